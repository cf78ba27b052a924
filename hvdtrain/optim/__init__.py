"""Optimizers, their parameter groups and learning rates, and the EMA."""
