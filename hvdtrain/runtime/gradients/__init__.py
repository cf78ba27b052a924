"""From the losses of micro-batches to gradients that all ranks share."""
