"""The metric that --best-by names, and the direction in which it gets better."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hvdtrain.components.source_code import SourceCode
from hvdtrain.config import Config
from hvdtrain.errors import UserError, did_you_mean
from hvdtrain.tasks.names import METRICS

NEAR_MISS = 0.8  # of difflib's similarity


@dataclass(frozen=True)
class Criterion:
    metric: str
    is_lower_better: bool

    @classmethod
    def of(cls, config: Config) -> "Criterion":
        best_by = config.best_by
        direction, _, name = best_by.partition(":")
        if direction not in ("min", "max") or not name:
            direction = ""
            name = best_by
        is_lower_better = "loss" in name.lower() or "error" in name.lower()  # a guess, for a hook's metric
        for metric in METRICS[config.task]:
            if name == metric.name or (name == metric.short_name and metric.is_reserved):
                name = metric.name
                is_lower_better = metric.is_lower_better
        return cls(name, direction == "min" if direction else is_lower_better)

    def value_in(self, metrics: Mapping[str, Any]) -> float | None:
        value = metrics.get(self.metric)
        return value if isinstance(value, int | float) else None

    def beats(self, value: float, other: float | None) -> bool:
        """In a tie, the earlier value stays the best."""
        if not math.isfinite(value):
            return False
        if other is None:
            return True
        return value < other if self.is_lower_better else value > other


def check_best_by(config: Config, hooks: Sequence[Any], of_own_metric: Mapping[str, bool | None] | None = None) -> None:
    """`of_own_metric` has the names that --metric gives, each with whether lower is better.

    What a hook will log is not known beforehand, so with hooks only a near miss of a shipped name is refused.
    """
    best_by = config.best_by
    criterion = Criterion.of(config)
    name = criterion.metric
    of_own_metric = of_own_metric or {}
    if name in of_own_metric and name == best_by and of_own_metric[name] != criterion.is_lower_better:
        raise UserError(f"Say whether {name} is better when it is lower or higher: --best-by min:{name} or max:{name}")
    known = [*(metric.name for metric in METRICS[config.task]), *of_own_metric]
    if name in known:
        return
    if hooks:
        spelling = name.lower().removeprefix("val_")
        shipped = [metric.short_name for metric in METRICS[config.task] if metric.is_reserved]
        is_near_miss = difflib.get_close_matches(spelling, shipped, 1, NEAR_MISS)
        is_in_a_hook = name in "".join(SourceCode(list(hooks)).texts())
        has_direction = name != best_by
        if has_direction or is_in_a_hook or not is_near_miss:
            return
    raise UserError(
        f"--best-by {name} is no metric of this run.{did_you_mean(name, known)} Choose one of {', '.join(known)}. "
        f"For one that a hook logs after a validation, write max:{name} or min:{name}."
    )
