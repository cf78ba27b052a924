"""The names in summary.json and metrics.jsonl that are the run's own."""

from typing import Any

from hvdtrain.runtime.gradients.cut import Cut
from hvdtrain.tasks.names import MAIN_METRIC, METRICS

ABOUT_THE_RUN = ("status", "stop_reason", "message", "dataset", "step", "world_size")
SIZES = ("batch_size", "micro_batch_size", "global_batch_size", "train_samples", "val_samples")


def summary_keys(task: str) -> list[str]:
    """Every summary has these, however early the run ended."""
    metrics = (metric.name for metric in METRICS[task] if metric.is_reserved)
    return [*ABOUT_THE_RUN, *SIZES, *metrics, "images_per_second", "skipped_images"]


def reserved_metrics(task: str) -> set[str]:
    main = MAIN_METRIC[task]
    return {
        *summary_keys(task),
        *("epoch", "lr", "train_loss", f"train_{main.short_name}", "memory_mib"),
        *("task", "last_step", "attempt", "run_dir", "format_version"),
        *("val_skipped", "val_trained_on", "val_warning", "val_split", main.name_with_leakage),
    }


def describe_sizes(cut: Cut) -> dict[str, Any]:
    sizes = {"batch_size": cut.call_size, "micro_batch_size": cut.size}
    return sizes | {"micro_batch_size_changed_at": list(cut.changed_at)}
