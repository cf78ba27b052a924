"""A run's settings and results: naming its folder, and reading and comparing what it holds."""
