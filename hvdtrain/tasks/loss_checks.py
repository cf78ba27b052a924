"""Tries a loss on noise: a broken contract is an error, and a lost guarantee is a warning."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from hvdtrain.data import targets
from hvdtrain.data.loading.loader import VALUES, Batch
from hvdtrain.data.loading.transfer import ImageFormat, in_memory_format
from hvdtrain.models.outputs import each_tensor, in_fp32
from hvdtrain.runtime.accumulator import LOSS, TERM
from hvdtrain.runtime.devices import autocast
from hvdtrain.runtime.gradients.buffers import COUNTER, MEAN, VARIANCE
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.tasks.loss import Terms
from hvdtrain.tasks.mixing import Mix, MixedBatch
from hvdtrain.tasks.task import Task
from hvdtrain.tasks.teachers import find_trained


def check_loss(task: Task, model: nn.Module, image_format: ImageFormat) -> tuple[list[str], list[str]]:
    """Returns warnings, and the names of the loss's own parameters that are to learn."""
    component = task.loss.component
    if not component.is_own:
        return [], []
    if task.config.extra_columns and "columns" not in task.loss.arguments:
        raise component.mistake("has no argument `columns`, so --extra-columns would do nothing.")
    trial = LossTrial(task, model, _noise(task, image_format))
    trial.check_contract()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings = list(trial.lost_guarantees())
    with component.blamed("failed"):
        trained, teachers = find_trained(task.loss.module, trial.losses_of, trial.images)
    for name in teachers:
        warnings.append(f"The loss runs its submodule {name} on the images, so that is a teacher and is not trained.")
    return warnings, trained


class LossTrial:
    """The model's outputs are detached, so that the loss alone is tried."""

    def __init__(self, task: Task, model: nn.Module, batch: Batch) -> None:
        self._task = task
        self._component = task.loss.component
        self._batch = batch
        self._all_rows = slice(0, len(batch))
        images = task.card.normalise(batch.images.to(task.device))
        self.images = in_memory_format(images, task.config.channels_last)
        with torch.no_grad(), autocast(task.precision, task.device):
            self._outputs = in_fp32(model(self.images.clone()))

    def check_contract(self) -> None:
        task = self._task
        losses = self._forward(self._all_rows, precision=task.precision)[LOSS]
        if not losses.requires_grad:
            raise self._component.mistake("has no gradient: it does not depend on the outputs, or it detaches them.")
        with self._component.blamed("failed in backward"):
            losses.sum().backward()
        task.loss.module.zero_grad()
        if task.config.mixup or task.config.cutmix:
            self._forward(self._all_rows, mix=Mix(0.7), precision=task.precision)
        self._check_missing_labels()

    def _check_missing_labels(self) -> None:
        stored = self._task.dataset.source.targets
        if not stored.size or (targets.count_known(stored) == len(stored)).all():
            return
        masked = copy.copy(self)
        masked._batch = Batch(self._batch.images, self._batch.records.clone())
        masked._batch.records[0, VALUES] = torch.nan
        if masked._forward(self._all_rows)[LOSS].isnan().any():
            raise self._component.mistake(
                "gives NaN for a missing label, which it gets as NaN. Compute it on labels.nan_to_num(), and then "
                "set it to 0 where labels.isnan()."
            )

    def lost_guarantees(self) -> Iterator[str]:
        warning = self._component.warning
        whole = self._terms(self._all_rows)
        reseeded = self._terms(self._all_rows, seed=1)
        first_three = self._terms(slice(0, 3))
        if not all(name.endswith((MEAN, VARIANCE, COUNTER)) for name in self._task.loss.changed_buffers()):
            yield warning("keeps state in buffers. Of each step, only the first micro-batch's changes are kept.")
        elif _differing(whole, reseeded):
            if names := _differing(whole, self._terms(self._all_rows)):
                yield warning(
                    f"keeps state outside a module's buffers{names}, so the run loses the guarantees of exact resume, "
                    "and of the same weights on any number of ranks."
                )
        elif self._task.config.micro_batch_size == "auto" and (names := _differing(first_three, whole)):
            yield warning(
                f"gives a sample a loss that depends on the others in its micro-batch{names}. "
                "Pass --micro-batch-size, so that neither memory nor the number of ranks chooses how many those are."
            )

    def losses_of(self, images: torch.Tensor) -> torch.Tensor:
        task = self._task
        seed_generators([0], task.device)
        records = self._batch.records.to(task.device)
        with autocast(task.precision, task.device):
            outputs = self._outputs_of(self._all_rows)
            given = task.loss.function(outputs, task.labels(records), images.clone(), **task.asked_for(records))
        return torch.stack(list(task.loss.terms(given, len(images)).values())).sum(0)

    def _terms(self, rows: slice, seed: int = 0) -> Terms:
        values = self._forward(rows, seed)
        terms = {name.removeprefix(TERM): term for name, term in values.items() if name.startswith(TERM)}
        return terms or {"its only term": values[LOSS]}

    def _forward(self, rows: slice, seed: int = 0, mix: Mix | None = None, precision: str = "fp32") -> Terms:
        task = copy.copy(self._task)
        task.precision = precision
        seed_generators([seed], task.device)
        failure = "failed on labels that are probabilities, as mixing makes them" if mix else "failed"
        with self._component.blamed(failure):
            return task.forward(lambda _: self._outputs_of(rows), MixedBatch(self._batch, mix), rows)

    def _outputs_of(self, rows: slice) -> Any:
        def of_rows(tensor: torch.Tensor) -> torch.Tensor:
            leaf = tensor.detach().requires_grad_(tensor.is_floating_point())
            return leaf[rows] if tensor.shape[:1] == (len(self._batch),) else leaf

        return each_tensor(of_rows, self._outputs)


def _differing(some: Terms, others: Terms) -> str:
    """Says in which terms the samples that both have differ, or nothing."""
    close = partial(torch.allclose, rtol=1e-3, atol=1e-5, equal_nan=True)
    names = [name for name, term in some.items() if name in others and not close(term, others[name][: len(term)])]
    return f" (in {', '.join(names)})" if names else ""


def _noise(task: Task, image_format: ImageFormat) -> Batch:
    """Of a size that no other dimension is likely to have, and with pairs of one class."""
    shape, dtype = image_format
    samples = 7 if len(task.card.classes) == 5 else 5
    brightness = torch.linspace(0.2, 1, samples).view(-1, 1, 1, 1)
    images = torch.rand((samples, *shape), generator=torch.Generator().manual_seed(0)) * brightness
    if dtype == "uint8":
        images = (images * 255).byte()
    return Batch(images, task.blank_batch(samples, image_format).records)
