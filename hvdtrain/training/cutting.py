"""Divides a step into micro-batches, by the settings and the ranks. hardware.py then fits that cut to the memory."""

from dataclasses import replace
from typing import Any

from hvdtrain.config import Config
from hvdtrain.errors import JobError
from hvdtrain.runtime.gradients.cut import DETERMINISTIC_SIZE, SMALL_FOR_BATCH_NORM, Cut, divide_up
from hvdtrain.runtime.text import join_lines
from hvdtrain.training.plan import Plan
from hvdtrain.training.separability import Traits


def stored_cut(checkpoint: dict[str, Any]) -> Cut:
    return Cut.from_stored(checkpoint["cut"])


def choose_cut(plan: Plan, ranks: int, traits: Traits) -> Cut:
    config = plan.config
    samples = plan.schedule.global_batch_size
    _refuse_single_samples(config, samples, traits)
    is_fixed = config.micro_batch_size != "auto" or config.deterministic
    is_separable = traits.is_separable and not config.deterministic  # several calls round differently from one
    if plan.checkpoint:
        before = stored_cut(plan.checkpoint)
        known = replace(before, trains_batch_norm=traits.trains_batch_norm, is_separable=is_separable)
        cut = _resumed(config, known, ranks, has_other_ranks=ranks != plan.checkpoint["world_size"])
        if cut.count != before.count or (not before.is_separable and cut.largest_call != known.largest_call):
            cut = cut.noting_change(plan.checkpoint["step"])
    else:
        whole = Cut.at(samples, samples, trains_batch_norm=traits.trains_batch_norm, is_separable=is_separable)
        cut = _first(config, whole, ranks)
    cut = _within_batch_size(config, replace(cut, is_fixed=cut.is_fixed or is_fixed))
    if config.sync == "gossip" and cut.count < ranks:
        raise JobError(f"With gossip, every rank needs a micro-batch. {describe_idle_ranks(cut, ranks)}")
    return cut


def describe_cut(cut: Cut, ranks: int, why: str = "") -> str:
    reason = f": {why}" if why else ""
    lines = [f"Micro-batch size {cut.size}{reason}."]
    per_rank = f", at most {divide_up(cut.count, ranks)} on a rank" if ranks > 1 else ""
    calls = f", in forward calls of at most {cut.call_size} samples" if cut.call_size < cut.size else ""
    sentences = f"A step has {cut.count} micro-batch{'es' if cut.count > 1 else ''}{per_rank}{calls}."
    if cut.is_repeatable:
        sentences += f" To repeat this run on any number of ranks, pass --micro-batch-size {cut.size}."
    elif cut.changed_at:
        sentences += f" The size was changed after step {', '.join(map(str, cut.changed_at))}."
    lines.append(sentences)
    if cut.count < ranks:
        lines.append(describe_idle_ranks(cut, ranks))
    if cut.trains_batch_norm and cut.largest_call < SMALL_FOR_BATCH_NORM:
        seen = f"BatchNorm sees only {cut.largest_call} samples at a time"
        lines.append(f"WARNING: {seen}; under {SMALL_FOR_BATCH_NORM}, accuracy suffers.")
    return join_lines(lines)


def describe_idle_ranks(cut: Cut, ranks: int) -> str:
    idle = ranks - cut.count
    fix = "Start fewer ranks, or raise --global-batch-size"
    if cut.samples // ranks >= cut.minimum:
        fix = f"Start fewer ranks, or {cut.way_to(cut.samples // ranks)}"
    verb = "is" if idle == 1 else "are"
    return f"{idle} of the {ranks} ranks {verb} idle in training, because a step has too few micro-batches. {fix}."


def _first(config: Config, whole: Cut, ranks: int) -> Cut:
    if config.micro_batch_size != "auto":
        return whole.resized(config.micro_batch_size)
    size = config.max_batch_size or (DETERMINISTIC_SIZE if config.deterministic else whole.samples)
    if config.batch_size != "auto" and not whole.is_separable:
        size = min(size, config.batch_size)
    cut = whole.resized(size)
    return cut if config.deterministic else cut.recounted(ranks)


def _resumed(config: Config, cut: Cut, ranks: int, has_other_ranks: bool) -> Cut:
    """A resume changes the cut only if the command asks for that."""
    if config.micro_batch_size != "auto":
        return cut if config.micro_batch_size == cut.size else cut.resized(config.micro_batch_size)
    if cut.is_fixed or config.deterministic:
        return cut
    if config.sync == "gossip" and has_other_ranks:  # its result depends on the ranks in any case
        return _first(config, cut.resized(cut.samples), ranks)
    if not cut.is_separable and _exceeds_batch_size(config, cut):
        return cut.resized(int(config.batch_size))
    return cut


def _within_batch_size(config: Config, cut: Cut) -> Cut:
    if cut.is_separable:
        return replace(cut, call_size=cut.size if config.batch_size == "auto" else min(cut.size, config.batch_size))
    if _exceeds_batch_size(config, cut):
        why = "--deterministic" if config.deterministic else "normalisation, dropout or the loss"
        raise JobError(
            f"A micro-batch of {cut.size} does not fit --batch-size {config.batch_size}, and {why} needs it in one "
            f"forward call. Raise or drop --batch-size, or {cut.way_to(int(config.batch_size))}."
        )
    return cut


def _exceeds_batch_size(config: Config, cut: Cut) -> bool:
    return config.batch_size != "auto" and config.batch_size < cut.call_size


def _refuse_single_samples(config: Config, samples: int, traits: Traits) -> None:
    if not traits.trains_batch_norm:
        return
    sizes = {
        "--global-batch-size": samples,
        "--micro-batch-size": config.micro_batch_size,
        "--batch-size": config.batch_size,
        "--max-batch-size": config.max_batch_size if config.micro_batch_size == "auto" else None,
    }
    for flag, size in sizes.items():
        if size == 1:
            raise JobError(f"BatchNorm cannot train on one sample at a time. Use {flag} 2 or more.")
