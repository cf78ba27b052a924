"""--dry-run: resolves a run as `train` would, and describes it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import yaml

from hvdtrain.config import Config
from hvdtrain.config.loading import combine
from hvdtrain.config.schema import DATA_PATHS, Layer
from hvdtrain.data import datasets
from hvdtrain.data.sources import Dataset
from hvdtrain.data.splits.choosing import check_holdout
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.text import join_lines
from hvdtrain.training import branching, messages
from hvdtrain.training.cutting import describe_cut
from hvdtrain.training.resolve import check_request, resolve
from hvdtrain.training.supplied import Supplied

FULL_SIZED = {"images": "ImageNet", "mnist": "MNIST", "cifar10": "CIFAR-10"}
FULL_VALIDATION = {"images": 50_000, "mnist": 10_000, "cifar10": 10_000}


def dry_run(job: Job, config: Config) -> str:
    """Where no data is named, it plans a new run on the full-sized data set."""
    unstaged = replace(config, stage_dir=None)
    if config.synthetic or config.from_run or any(getattr(config, name) for name in DATA_PATHS):
        request = check_request(job.world, unstaged, Supplied(), RunFolder(config.run_dir) if config.run_dir else None)
    else:
        request = check_request(job.world, unstaged, Supplied(), None, stand_in_data=_stand_in(config))
    plan = resolve(job, request)
    lines = _settings_as_yaml(replace(plan.config, stage_dir=config.stage_dir, dry_run=False), config.origin.layers)
    lines.append("")
    lines.append(f"Ranks: {job.world.size}.")
    lines.append(messages.describe_plan(plan))
    if plan.finished_summary:
        lines.append(messages.already_finished(plan.finished_summary, plan.schedule))
    else:
        is_settled = plan.checkpoint or plan.cut.is_fixed or plan.cut.is_separable
        lines.append(describe_cut(plan.cut, job.world.size, "" if is_settled else "if memory allows"))
    if plan.branches_from:
        lines.append(branching.describe(plan))
    elif plan.checkpoint and not plan.finished_summary:
        lines.append(f"The run would resume from step {plan.checkpoint['step']}.")
    return join_lines([*lines, "", *_schedule_table(plan.schedule)])


def _settings_as_yaml(config: Config, layers: Sequence[Layer]) -> list[str]:
    """Those that differ from the shipped recipe come first. Together, the lines are a config file."""
    shipped = [layer for layer in layers if layer.recipe]
    source = f"the recipe {shipped[-1].recipe}" if shipped else "the defaults"
    original = combine(shipped, {}).as_dict()
    changed = []
    unchanged = []
    for name, value in config.as_dict().items():
        line = f"{name}: {_inline_yaml(value)}"
        if value == original[name]:
            unchanged.append(line)
        else:
            changed.append(f"{line}  # instead of {_inline_yaml(original[name])}")
    if not changed:
        return [f"# No setting differs from {source}:", *unchanged]
    return [f"# Settings that differ from {source}:", *changed, "#", "# All other settings:", *unchanged]


def _inline_yaml(value: object) -> str:
    """YAML writes a value on one line, with no end marker, only inside a list."""
    in_brackets = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf)
    return in_brackets.strip()[1:-1]


def _stand_in(config: Config) -> Dataset:
    noise = datasets.synthetic(config)
    samples = len(noise.train_rows)
    check_holdout(config.val_holdout, samples)
    held_out = int(config.val_holdout if config.val_holdout >= 1 else config.val_holdout * samples)
    return replace(
        noise,
        name=f"none was named, so this plan is for {FULL_SIZED[config.dataset]}",
        train_rows=range(samples - held_out),
        val_rows=range(held_out or FULL_VALIDATION[config.dataset]),
    )


def _schedule_table(schedule: Schedule) -> list[str]:
    config = schedule.config
    epochs = [0, config.warmup_epochs, *config.lr_milestones, *config.resize_epochs, config.epochs / 2]
    if config.schedule == "wsd":
        epochs.append((schedule.scheduled_steps - schedule.decay_steps) / schedule.steps_per_epoch)
    steps = sorted({round(epoch * schedule.steps_per_epoch) for epoch in epochs} | {schedule.total_steps - 1})
    rows = [
        f"{step:9,}{step / schedule.steps_per_epoch:9.2f}{schedule.lr(step):15.4g}{schedule.image_size(step):7}"
        for step in steps
    ]
    return ["     step    epoch  learning rate  image", *rows]
