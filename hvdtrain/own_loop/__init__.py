"""hvdtrain.open_run: the runtime's guarantees for a training loop that the user has written."""
