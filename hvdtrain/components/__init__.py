"""Looks into the models, losses, optimizers, transforms and data sets that users bring."""
