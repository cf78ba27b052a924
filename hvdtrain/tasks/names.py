"""The validation metrics of each task. Its `Totals.metrics` computes them. This file imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from hvdtrain.tasks.metric import PREFIX, VAL_LOSS, Metric

MACRO_F1 = Metric("val_macro_f1", "macro F1")
AUROC = Metric("val_auroc", "AUROC", ranks_images=True)
# The first of each is the task's main metric.
METRICS = {
    CLASSIFICATION: (
        Metric("val_top1", "top-1"),
        Metric("val_top5", "top-5", min_outputs=6),
        VAL_LOSS,
        Metric("val_balanced_accuracy", "balanced accuracy"),
        MACRO_F1,
        Metric("val_calibration_error", "calibration error", is_lower_better=True, is_printed=False),
        Metric("val_auroc", "AUROC", ranks_images=True, is_printed=False, is_reserved=False),
    ),
    MULTILABEL: (
        Metric("val_map", "mAP", ranks_images=True),
        AUROC,
        VAL_LOSS,
        MACRO_F1,
        Metric("val_micro_f1", "micro F1"),
    ),
    REGRESSION: (
        Metric("val_mae", "MAE", is_percentage=False, is_lower_better=True),
        Metric("val_rmse", "RMSE", is_percentage=False, is_lower_better=True),
        Metric("val_r2", "R\u00b2", is_percentage=False),
        VAL_LOSS,
    ),
}
MAIN_METRIC = {task: metrics[0] for task, metrics in METRICS.items()}


def main_metric_in(values: Mapping[str, Any]) -> Metric:
    """The main metric of the task that a summary or a report names. The default is classification."""
    return MAIN_METRIC[values.get("task") or CLASSIFICATION]


def find_metric(task: str, name: str) -> Metric | None:
    """`name` may be given with or without val_."""
    return next((metric for metric in METRICS[task] if name in (metric.name, metric.short_name)), None)


def metrics_to_show(task: str, outputs: int) -> list[Metric]:
    return [metric for metric in METRICS[task] if outputs >= metric.min_outputs]


def own_metrics(shipped: Sequence[Metric], results: Mapping[str, Any]) -> list[Metric]:
    """Those among a validation's results that --metric or a hook gave."""
    ours = {name for metric in shipped for name in (metric.name, metric.name_with_leakage)}
    names = (name for name, value in results.items() if name.startswith(PREFIX) and isinstance(value, float))
    return [Metric(name, name.removeprefix(PREFIX), is_percentage=False) for name in names if name not in ours]
