"""Measures a run on this machine before it is started."""
