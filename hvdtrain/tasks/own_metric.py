"""--metric: a user's function of all outputs and targets of a split."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hvdtrain.components import factories
from hvdtrain.components.factories import Component
from hvdtrain.config import Config
from hvdtrain.data import targets
from hvdtrain.data.sources import Dataset
from hvdtrain.errors import UserError
from hvdtrain.runtime.seeding import seeded
from hvdtrain.tasks.choosing import TASKS
from hvdtrain.tasks.metric import PREFIX
from hvdtrain.tasks.names import find_metric
from hvdtrain.tasks.outputs import Head, Outputs

COUNTS = ("samples", "skipped", "trained_on", "warning", "split")  # a validation logs these too


def find_own_metric(config: Config, given: Any = None) -> Component | None:
    if config.metric is None and given is None:
        if config.metric_options:
            raise UserError("metric_options are given, but no metric. Name one with --metric.")
        return None
    return factories.resolve("metric", config.metric or "", config.metric_options, {}, given)


def compute(metric: Component, task: str, outputs: Outputs) -> dict[str, float]:
    """Calls the metric. Each name in the result begins with val_."""
    with seeded(0), metric.blamed("failed"):
        given = metric.factory(torch.tensor(outputs.logits), torch.tensor(outputs.truth), **metric.options)
        own_name = metric.name.rpartition(":")[2] if ":" in metric.name else getattr(metric.factory, "__name__", "")
        named = given if isinstance(given, Mapping) else {own_name if own_name.isidentifier() else "metric": given}
        values = {str(name).removeprefix(PREFIX): float(value) for name, value in named.items()}
    for name in values:
        if find_metric(task, name) or name in COUNTS:
            raise metric.mistake(f"gives {PREFIX}{name}, which the run computes itself. Choose another name.")
    return {PREFIX + name: value for name, value in values.items()}


def try_out(metric: Component, head: Head, dataset: Dataset) -> dict[str, bool | None]:
    """The metric's names, each with whether lower is better, or None if perfect and random outputs score alike."""
    rows = np.asarray(dataset.val_rows)
    source = dataset.source
    labels = source.labels[rows] if len(source.labels) else rows % len(head.names)
    vectors = targets.as_floats(source.targets[rows]) if source.targets.size else np.empty((len(rows), 0))
    noise = np.random.RandomState(0).normal(size=(len(rows), len(head.names))).astype(np.float32)
    random = Outputs.of(labels.astype(np.int64), vectors, noise * head.std + head.mean if head.std else noise)
    perfect = random._replace(logits=TASKS[head.task].perfect_logits(random))
    worse, better = (compute(metric, head.task, outputs) for outputs in (random, perfect))
    gains = {name: better.get(name, math.nan) - value for name, value in worse.items()}
    return {name: gain < 0 if abs(gain) > 0 else None for name, gain in gains.items()}
