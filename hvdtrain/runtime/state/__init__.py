"""Saves and loads objects that have state_dict(), from all ranks together or from one that survives."""
