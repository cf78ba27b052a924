"""The run folder: who owns it, what its attempts have logged and cost, and whether it restarts."""
