"""Keeps a job on many ranks alive and resumable. It knows no image, label or recipe."""
