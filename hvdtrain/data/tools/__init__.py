"""What `inspect`, `pack` and `predict` do with data."""
