"""--from: a new run that goes on from another's checkpoint, with a schedule of its own."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.config import Config
from hvdtrain.errors import JobError, UserError, unwritable_run_dir
from hvdtrain.files import atomic_write
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runs.reading_commands import parent_of
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.state import checkpoints
from hvdtrain.runtime.state.checkpoints import Checkpoint
from hvdtrain.runtime.text import shell_word
from hvdtrain.training.plan import Plan


def check_source(source: Path, run: RunFolder | None) -> None:
    """A branch that has saved a checkpoint no longer needs its parent."""
    if run and (run.saved_steps() or run.weights.exists()):
        return
    if not parent_of(source).saved_steps() and source.is_dir():
        raise UserError(f"--from {source} has no checkpoint. To start from its weights alone, use --pretrained.")


def read_source(source: Path) -> bytes | None:
    """That checkpoint, or the latest of that run."""
    if source.is_dir():
        return checkpoints.read_latest(RunFolder(source))
    try:
        if checkpoints.is_intact(source):
            return source.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}. Name another checkpoint.") from None
    raise UserError(f"--from {source} is damaged, or is not a checkpoint. Name another one.")


def as_branch(plan: Plan, parent: RunFolder, source: Path, parents_values: dict[str, Any]) -> Plan:
    """`plan` would resume the parent. Its config names the exact checkpoint, so config.yaml repeats the branch."""
    assert plan.checkpoint
    step = plan.checkpoint["step"]
    total = plan.schedule.total_steps
    if step > total or (step == total and parents_values):
        epoch = step / plan.schedule.steps_per_epoch
        raise JobError(
            f"--from {source} is at epoch {epoch:.4g}, so a branch of {plan.config.epochs} epochs has nothing "
            f"left to train. Raise --epochs, or name an earlier file in {parent.checkpoints}."
        )
    file = source if source.parent == parent.checkpoints else parent.checkpoint(step)
    record = {"run": str(parent.path), "checkpoint": file.name, "step": step, "settings": parents_values}
    config = replace(plan.config, from_run=file)
    return replace(plan, config=config, parents=[*plan.parents, record], branches_from=parent)


def describe(plan: Plan) -> str:
    parent = plan.parents[-1]
    step = parent["step"]
    before = Schedule(replace(plan.config, **parent["settings"]), len(plan.dataset.train_rows))
    return (
        f"Branching from step {step} of {parent['run']}. Its learning rate was {before.lr(max(0, step - 1)):.3g} "
        f"there, and this run goes on at {plan.schedule.lr(step):.3g}."
    )


def copy_metrics(parent: RunFolder, run: RunFolder) -> None:
    """The log then drops the lines after the checkpoint, as it does for a resume."""
    if not parent.metrics.exists():
        return
    try:
        with parent.metrics.open("rb") as lines, atomic_write(run.metrics) as copy:
            shutil.copyfileobj(lines, copy)
    except OSError as error:
        raise unwritable_run_dir(run.path, error) from None


def refuse_other_source(asked: Config, checkpoint: Checkpoint, run: RunFolder) -> None:
    """A resume would ignore --from, so it must be the one that the run began with, or be gone."""
    source = asked.from_run
    parent = next(reversed(checkpoint.get("parents", [])), None)
    if not source or (parent and not source.exists()):
        return
    begun_from = []
    if parent:
        parent_run = RunFolder(Path(parent["run"]))
        begun_from = [parent_run.path, parent_run.checkpoints / parent["checkpoint"]]
    if source.resolve() not in map(Path.resolve, begun_from):
        raise UserError(
            f"{run.path} holds a run already, which did not branch from {source}. Choose a new --run-dir; or to "
            f"resume that run, pass only --run-dir {shell_word(run.path)}"
        )
