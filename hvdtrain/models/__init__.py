"""Networks, and their weights."""
