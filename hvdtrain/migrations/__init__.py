"""Brings what an earlier release stored to today's format, as it is loaded. No other code knows of those releases."""
