"""Which images are trained on and which are validated on, and leakage between the two."""
