"""Builds Horovod for the installed torch."""
