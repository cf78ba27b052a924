"""One module for each way that data lies on disk."""
