"""Brings a job that stops, fails or hangs to an orderly end."""
