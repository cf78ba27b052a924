"""Runs a user's own program as the ranks of a job: connected, watched, and ended together."""
