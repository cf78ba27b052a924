"""What a run says when it begins and when it ends."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hvdtrain.config import Config
from hvdtrain.config.tasks import count_outputs
from hvdtrain.data.sources import Dataset
from hvdtrain.optim.schedule import Schedule
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.votes import StopReason
from hvdtrain.runtime.text import join_lines, shell_word
from hvdtrain.tasks.names import MAIN_METRIC
from hvdtrain.training.early_stopping import PATIENCE
from hvdtrain.training.hooks import HOOK
from hvdtrain.training.plan import Plan

STOPPED_BY = {
    StopReason.STOP_FILE: "the stop file",
    StopReason.TIME_LIMIT: "the time limit",
    StopReason.SIGNAL: "a signal",
}
PURPOSES = {"validation": "validate on", "hold-out": "validate on, held out", "test": "test on"}


def describe_plan(plan: Plan) -> str:
    config = plan.config
    dataset = plan.dataset
    facts = plan.leakage.facts
    training = f"{len(dataset.train_rows):,} images to train on"
    validation = f"{len(dataset.val_rows):,} to {PURPOSES[dataset.val_split]}"
    if config.folds:
        validation += f" as fold {config.fold} of {config.folds}"
    lines = [f"Data: {dataset.name}, {count_outputs(config.task, len(dataset.classes))}; {training}, {validation}."]
    if dataset.validates_on_test:
        lines.append(
            "There is no validation split, so the metrics are those of the test split. "
            "To validate on training images instead, start a run with --val-holdout 0.1."
        )
    if len(dataset.groups):
        lines.append(_describe_groups(dataset))
    if excluded := len(plan.leakage.excluded_rows):
        lines.append(f"{excluded:,} of the validation images are also trained on, so the metrics exclude them.")
    elif about_leakage := facts.get("val_warning") or MAIN_METRIC[config.task].describe_leakage(facts):
        lines.append(about_leakage)
    return join_lines([*lines, *plan.schedule.describe()])


def _describe_groups(dataset: Dataset) -> str:
    trained = np.unique(dataset.groups[dataset.train_rows])
    scored = np.unique(dataset.groups[dataset.val_rows])
    shared = len(np.intersect1d(trained, scored))
    return (
        f"Groups: {len(trained):,} among the training images and {len(scored):,} among the {dataset.val_split} images; "
        f"{shared:,} on both sides."
    )


def already_finished(summary: Mapping[str, Any], schedule: Schedule) -> str:
    is_paused = summary["step"] < schedule.total_steps and summary["stop_reason"] not in (HOOK, PATIENCE)
    advice = "Raise --max-steps, or set it to none," if is_paused else "Choose a new --run-dir"
    return f"This run is already finished, at step {summary['step']}. {advice} to train more."


def stopped(reason: StopReason, step: int, run: RunFolder, has_advanced: bool) -> str:
    verb = f"Remove {run.stop_file}, and run" if reason is StopReason.STOP_FILE else "Run"
    advice = f"{verb} the same command with --run-dir {shell_word(run.path)} to go on."
    if reason is StopReason.TIME_LIMIT and not has_advanced:
        advice = (
            "There was no time to advance, so the same command would not get further either. Allow more time: "
            "the Slurm scripts need a --time of over 4 minutes, besides that of start-up and of one validation."
        )
    return f"Stopped by {STOPPED_BY[reason]} and saved at step {step}. {advice}"


def finished(config: Config, step: int, dataset_name: str, metrics: Mapping[str, Any]) -> str:
    main = MAIN_METRIC[config.task]
    scored = f"{metrics.get('val_split', 'validation')} images scored"
    counts = f"{metrics['val_samples']:,} {scored}"
    if metrics.get("val_skipped"):
        counts += f", {metrics['val_skipped']:,} unreadable"
    result = main.describe(metrics[main.name])
    sentences = [f"Finished at step {step}: {result} on {dataset_name} ({counts})."]
    if main.name_with_leakage in metrics:
        sentences.append(main.describe_leakage(metrics))
    if "val_warning" in metrics:
        sentences.append(metrics["val_warning"])
    return " ".join(sentences)
