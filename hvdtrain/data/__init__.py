"""Turns a data set into batches."""
