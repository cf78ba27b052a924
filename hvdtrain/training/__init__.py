"""The training path. Read loop.py first, then learner.py; run.py puts the parts together."""
