"""Tries a loss and an optimizer on a throwaway model: a mistake is an error, and a lost guarantee is a warning."""

import inspect
import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from hvdtrain.components.source_code import SourceCode
from hvdtrain.config.schema import DEFAULTS
from hvdtrain.data.loading.loader import Batch
from hvdtrain.models.card import Card
from hvdtrain.models.outputs import each_tensor
from hvdtrain.optim.optimizers import ScheduledOptimizer
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.gradients.sync import checksum
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.state.checkpoints import PLAIN_STATE, unstorable
from hvdtrain.runtime.state.modules import load_state
from hvdtrain.tasks.classification.losses import WHOLE, Loss
from hvdtrain.tasks.classification.mixing import Mix
from hvdtrain.tasks.classification.objective import Objective, Scored
from hvdtrain.training.learner import Ingredients

STEPS = 3  # before a save, and again after it
WELL_TRIED = ("sgd", "adam", "adamw", "lars")
ImageFormat = tuple[tuple[int, ...], str]


def check_components(
    make_model: Callable[[], nn.Module], card: Card, schedule: Schedule, ingredients: Ingredients, image: ImageFormat
) -> list[str]:
    """Running out of memory is left for the probe to explain."""
    config = schedule.config
    warnings = list[str]()
    if config.loss != DEFAULTS["loss"] or config.loss_options:
        surviving_out_of_memory(lambda: warnings.extend(_try_loss(make_model(), card, schedule, ingredients, image)))
    if config.optimizer not in WELL_TRIED or config.optimizer_options:
        surviving_out_of_memory(lambda: warnings.extend(_try_optimizer(make_model(), schedule, ingredients.optimizer)))
    return warnings


def _try_loss(
    model: nn.Module, card: Card, schedule: Schedule, ingredients: Ingredients, image: ImageFormat
) -> Iterator[str]:
    config = schedule.config
    device = next(model.parameters()).device
    loss = Loss(config, len(card.classes), device, ingredients.loss, ingredients.class_counts)
    if config.label_smoothing and not (loss.part.takes("label_smoothing") or loss.part.takes("config")):
        yield loss.part.warning(f"takes no label_smoothing, so the recipe's {config.label_smoothing:g} does nothing.")
    if not loss.part.is_own:
        return
    batch = _noise(image, len(card.classes))
    outputs = _outputs(model, Objective(config, card, device), batch)

    def score(rows: slice, seed: int = 0, mix: Mix | None = None, precision: Any = "fp32") -> Scored:
        def rows_of(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[rows] if tensor.shape[:1] == batch.labels.shape else tensor

        seed_generators([seed], device)
        objective = Objective(replace(config, precision=precision), card, device, loss)
        with loss.part.blamed("failed on labels that are probabilities, as mixing makes them" if mix else "failed"):
            return objective.score(lambda _: each_tensor(rows_of, outputs), batch, rows, mix)

    everything = slice(0, len(batch.labels))
    losses = score(everything, precision=config.precision).losses
    if not losses.requires_grad:
        raise loss.part.mistake("has no gradient: it does not depend on the outputs, or it detaches them.")
    with loss.part.blamed("failed in backward"):
        losses.sum().backward()
    if config.mixup or config.cutmix:
        score(everything, mix=Mix(0.7), precision=config.precision)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield from _lost_by_loss(loss, score, everything)


def _lost_by_loss(loss: Loss, score: Callable[..., Scored], everything: slice) -> Iterator[str]:
    loses = "so the run loses the guarantee of the same weights on any ranks and pass size"
    whole = score(everything)
    again = score(everything, seed=1)
    half = score(slice(0, 3))
    if loss.changed_buffers():
        yield loss.part.warning(f"keeps state that each rank changes in each pass, {loses}. One rank's is saved.")
    elif names := _differing(whole, again):
        if _differing(whole, score(everything)):
            yield loss.part.warning(f"keeps state outside a module's buffers{names}, {loses}, and exact resume.")
        else:
            yield loss.part.warning(f"draws random numbers{names}, {loses}.")
    elif names := _differing(half, whole):
        yield loss.part.warning(
            f"gives a sample a loss that depends on the others in its pass{names}, {loses}. "
            "To repeat it, keep the ranks and --batch-size. Running out of memory still shrinks the pass."
        )


def _differing(some: Scored, others: Scored) -> str:
    """Says in which terms the samples that both have differ, or nothing."""
    ours, theirs = (scored.terms or {WHOLE: scored.losses} for scored in (some, others))
    close = partial(torch.allclose, rtol=1e-3, atol=1e-5, equal_nan=True)
    names = [name for name, term in ours.items() if name in theirs and not close(term, theirs[name][: len(term)])]
    return f" (in {', '.join(names) or 'its only term'})" if names else ""


def _noise(image: ImageFormat, num_classes: int) -> Batch:
    """Of a size that no other dimension is likely to have, and with pairs of one class."""
    shape, dtype = image
    samples = 7 if num_classes == 5 else 5
    generator = torch.Generator().manual_seed(0)
    brightness = torch.linspace(0.2, 1, samples).view(-1, 1, 1, 1)
    images = torch.rand((samples, *shape), generator=generator) * brightness
    return Batch((images * 255).byte() if dtype == "uint8" else images, torch.arange(samples) % min(2, num_classes))


def _outputs(model: nn.Module, objective: Objective, batch: Batch) -> Any:
    """Cut loose from the model, so that the loss alone is tried."""
    with torch.no_grad():
        outputs = objective.score(model, batch).outputs
    return each_tensor(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), outputs)


def _try_optimizer(model: nn.Module, schedule: Schedule, own: Any) -> Iterator[str]:
    optimizer = ScheduledOptimizer(model, schedule, own)
    part = optimizer.part
    if not part.is_own:
        return optimizer.step_without_data(0)
    for setting, value in _overruled(optimizer, schedule):
        raise part.mistake(
            f"has its own {setting} of {value}, which would do nothing: each group brings one. "
            f"Remove it, and pass --{setting.replace('_', '-')} {value}."
        )
    held = {parameter for group in optimizer.inner.param_groups for parameter in group["params"]}
    if not held <= set(model.parameters()):
        raise part.mistake("holds parameters that are not the model's. Use those of the groups that it gets.")
    if left_out := [name for name, each in model.named_parameters() if each.requires_grad and each not in held]:
        yield part.warning(f"leaves out {len(left_out)} of the model's tensors, such as {left_out[0]}: they stay put.")
    _take_steps(optimizer, range(STEPS))
    saved = io.BytesIO()
    if problem := unstorable([model.state_dict(), optimizer.state_dict()], saved):
        raise part.mistake(f"has {problem} in its state_dict(). {PLAIN_STATE}")
    _take_steps(optimizer, range(STEPS, 2 * STEPS))
    uninterrupted = checksum(model)

    del optimizer
    saved.seek(0)
    with saved:
        weights, state = torch.load(saved, map_location="cpu", weights_only=True)
    optimizer = ScheduledOptimizer(model, schedule, own)
    load_state(model, weights)
    optimizer.load_state_dict(state)
    _take_steps(optimizer, range(STEPS, 2 * STEPS))
    if checksum(model) != uninterrupted:
        yield part.warning(
            "takes other steps after a save and a load, so the run loses exact resume. "
            "Keep all that it remembers in its state_dict()."
        )


def _overruled(optimizer: ScheduledOptimizer, schedule: Schedule) -> Iterator[tuple[str, Any]]:
    """What the factory chose for the whole optimizer, and no group has."""
    made = optimizer.inner
    classes = type(made).__mro__
    # A number that is typed may equal the class's default.
    typed = SourceCode(optimizer.part.factory).keywords_passed_to(["__init__", *(each.__name__ for each in classes)])
    for name, ours in (("lr", schedule.peak_lr or 1), ("weight_decay", schedule.config.weight_decay)):
        harmless = [None, ours, *(group.get(name) for group in made.param_groups if not group.get("spared"))]
        if name not in typed:
            arguments = [inspect.signature(each.__init__).parameters.get(name) for each in classes]  # type: ignore[misc]
            harmless += [argument.default for argument in arguments if argument]
        if (value := getattr(made, "defaults", {}).get(name)) not in harmless:
            yield name, value


def _take_steps(optimizer: ScheduledOptimizer, steps: range) -> None:
    for step in steps:
        optimizer.step_without_data(step)
