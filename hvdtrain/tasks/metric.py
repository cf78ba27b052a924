"""What logs, tables and summaries know of a validation metric."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PREFIX = "val_"
SMALL = 0.01  # a target may be in any unit
LATEST = "step"  # in place of a metric that chooses the best weights, where none may


@dataclass(frozen=True)
class Metric:
    name: str  # in metrics.jsonl, in summary.json and for --best-by. It begins with val_
    label: str
    is_percentage: bool = True
    is_lower_better: bool = False
    is_printed: bool = True  # after each validation of a run
    is_reserved: bool = True  # if not, a hook may log a metric of that name in its place
    ranks_images: bool = False  # so it needs every image's logits, and no sums will do
    min_outputs: int = 1  # with fewer classes it says nothing, so it is stored but not shown

    @property
    def short_name(self) -> str:
        return self.name.removeprefix(PREFIX)

    @property
    def name_of_best(self) -> str:
        """For its value with the best weights."""
        return f"best_{self.short_name}"

    @property
    def name_of_interval(self) -> str:
        return f"{self.name}_interval"

    @property
    def name_with_leakage(self) -> str:
        """For its value with the validation images that were also trained on."""
        return f"{self.name}_with_leakage"

    def format(self, value: float) -> str:
        if self.is_percentage:
            return f"{value:.2f}%"
        return f"{value:.4g}" if self.name != "val_loss" and 0 < abs(value) < SMALL else f"{value:.4f}"

    def describe(self, value: float) -> str:
        return f"{self.label} {self.format(value)}"

    def describe_leakage(self, results: Mapping[str, Any]) -> str:
        """What a validation's results say of images that were also trained on, if there are any."""
        count = results.get("val_trained_on")
        if self.name_with_leakage in results:
            return (
                f"{count:,} validation images were also trained on, and are left out of the metrics. "
                f"With them, {self.label} would be {self.format(results[self.name_with_leakage])}."
            )
        return f"{count:,} of the scored images are duplicates of training images." if count else ""


VAL_LOSS = Metric("val_loss", "loss", is_percentage=False, is_lower_better=True)  # every task has it
