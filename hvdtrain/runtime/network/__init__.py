"""The network that the ranks talk over."""
