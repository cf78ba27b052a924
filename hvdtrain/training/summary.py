"""The names in summary.json and metrics.jsonl that are the run's own."""

from typing import Any

from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.tasks import MAIN_METRIC, METRICS

# Every summary has these, however early the run ended.
SUMMARY_KEYS = (
    "status",
    "stop_reason",
    "message",
    "dataset",
    "step",
    "world_size",
    "batch_size",
    "micro_batch_size",
    "global_batch_size",
    "train_samples",
    "val_samples",
    *(metric.name for metric in METRICS),
    "images_per_second",
    "skipped_images",
)
RESERVED_METRICS = {
    *SUMMARY_KEYS,
    *("epoch", "lr", "train_loss", f"train_{MAIN_METRIC.short_name}", "memory_mib"),
    *("last_step", "attempt", "run_dir", "format_version"),
    *("val_skipped", "val_trained_on", "val_warning", "val_split", MAIN_METRIC.name_with_leakage),
}


def describe_sizes(cut: Cut) -> dict[str, Any]:
    sizes = {"batch_size": cut.call_size, "micro_batch_size": cut.size}
    return sizes | {"micro_batch_size_changed_at": list(cut.changed_at)}
