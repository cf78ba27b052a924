"""What is learnt: the loss, the mixing of targets, and the metrics. task.py is the seam; this file imports no torch."""

from hvdtrain.tasks.classification.names import MAIN_METRIC, METRICS

__all__ = ["MAIN_METRIC", "METRICS"]
