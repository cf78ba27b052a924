"""The validation metrics of classification. `Totals.metrics` in metrics.py computes each."""

from hvdtrain.tasks.metric import VAL_LOSS, Metric

MAIN_METRIC = Metric("val_top1", "top-1")
METRICS = (
    MAIN_METRIC,
    Metric("val_top5", "top-5"),
    VAL_LOSS,
    Metric("val_balanced_accuracy", "balanced accuracy"),
    Metric("val_macro_f1", "macro F1"),
    Metric("val_calibration_error", "calibration error", is_lower_better=True, is_printed=False),
)
