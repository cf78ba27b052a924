"""Examines whether a job will run well here."""
