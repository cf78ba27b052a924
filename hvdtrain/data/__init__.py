"""Data sets, the order of their samples, and their way into batches. Knows a rank only as two integers."""
