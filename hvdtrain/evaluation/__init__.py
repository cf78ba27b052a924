"""Puts a trained model to use."""
