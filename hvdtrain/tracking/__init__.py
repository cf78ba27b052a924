"""Copies a run folder's files to MLflow or Weights & Biases, from a process that training never waits for."""
