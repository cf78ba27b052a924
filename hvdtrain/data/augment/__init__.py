"""Crops, flips, augmentation policies and a user's transform."""
