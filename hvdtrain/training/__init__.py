"""The training path. Read run.py, loop.py and step.py first."""
