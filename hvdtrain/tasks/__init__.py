"""What is learnt: the loss, the mixing of targets, and the metrics. task.py is the interface."""
