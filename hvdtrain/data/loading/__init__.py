"""From rows to batches: plan, read, decode, and load ahead."""

WORKER_MODULE = "hvdtrain.data.loading.chunk_reader"  # the forkserver imports it once for all loader processes
