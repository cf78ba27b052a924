"""What was trained, on what, and what the reader must know before any number."""

import os
from typing import Any, NamedTuple

from hvdtrain.config.tasks import CLASSIFICATION, MULTILABEL, REGRESSION, count_outputs
from hvdtrain.credentials import hide_credentials
from hvdtrain.errors import Status
from hvdtrain.evaluation import results
from hvdtrain.evaluation.anonymous import anonymous_name, anonymous_text, anonymous_value
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report.recorded import Recorded
from hvdtrain.evaluation.report.wording import counted, is_pooled
from hvdtrain.tasks.names import MAIN_METRIC

TASKS = {CLASSIFICATION: "Classification", MULTILABEL: "Multi-label classification", REGRESSION: "Regression"}


class Overview(NamedTuple):
    title: str
    rows: dict[str, str]
    warnings: list[str]
    notes: list[str]


def describe(found: Evaluation, runs: list[Recorded]) -> Overview:
    facts = found.facts
    dataset = anonymous_name(facts["dataset"])
    rows = _training(found, runs) if runs else {"Model": model_name(found), "Training": "No run folder records it."}
    rows["Task"] = _task(found)
    rows["Scored on"] = f"{results.describe_split(facts)} of {dataset}"
    if facts.get("val_skipped"):
        rows["Scored on"] += f", leaving out {facts['val_skipped']:,} that are unreadable"
    warnings = [
        *(each.strip() for each in facts.get("val_warning", "").split("WARNING:")),
        MAIN_METRIC[facts["task"]].describe_leakage(facts),
        *map(_unfinished, runs),
    ]
    return Overview(
        title=f"{_model(runs[0]) if runs else model_name(found)} on {dataset}",
        rows=rows,
        warnings=[_shareable(each, found) for each in warnings if each],
        notes=[_shareable(note, found) for note in facts["notes"]],
    )


def model_name(found: Evaluation) -> str:
    """As it was given to `evaluate`."""
    return anonymous_name(anonymous_value(hide_credentials(found.facts["model"])))


def _model(run: Recorded) -> str:
    """Pretrained weights bring their own model, which only the summary names."""
    name = run.settings["model"] or run.summary.get("model") or run.settings["pretrained"] or "A model"
    return anonymous_value(hide_credentials(name))


def _training(found: Evaluation, runs: list[Recorded]) -> dict[str, str]:
    run = runs[0]
    settings = run.settings
    folder = run.folder.path.parent if is_pooled(found) else run.folder.path
    name = anonymous_name(os.path.basename(os.path.abspath(folder)))
    weights = f"the last of each of the {len(runs)} runs in {name}"
    if not is_pooled(found):
        weights = f"{os.path.basename(model_name(found))} of the run {name}, from step {found.facts['step']:,}"
        if epoch := run.validation_at(found.facts["step"]).get("epoch"):
            weights += f" (epoch {epoch:.4g})"
    rows = {"Model": _model(run), "Started from": _start(settings), "Weights": weights}
    if counts := sorted({each.summary["train_samples"] for each in runs if each.summary.get("train_samples")}):
        span = f"{counts[0]:,}" if len(counts) == 1 else f"{counts[0]:,} to {counts[-1]:,}"
        dataset = anonymous_name(str(run.summary.get("dataset")))
        rows["Trained on"] = f"{span} images of {dataset}{' in each fold' if is_pooled(found) else ''}"
    rows["Recipe"] = (
        f"{counted(settings['epochs'], 'epoch')} of {anonymous_value(settings['optimizer'])}, with a global batch "
        f"size of {settings['global_batch_size']:,} and the loss {anonymous_value(settings['loss'])}"
    )
    if settings["max_steps"] is not None:
        rows["Recipe"] += f", limited to {counted(settings['max_steps'], 'step')}"
    return rows


def _start(settings: dict[str, Any]) -> str:
    if settings["from_run"]:
        return f"a checkpoint of {anonymous_value(settings['from_run'])}"
    if not settings["pretrained"]:
        return "no pretrained weights"
    frozen = ", with a frozen backbone" if settings["freeze_backbone"] else ""
    return f"the pretrained weights {anonymous_value(settings['pretrained'])}{frozen}"


def _task(found: Evaluation) -> str:
    head = found.totals.head
    text = f"{TASKS[head.task]}, with {count_outputs(head.task, len(head.names))}"
    present = len(found.facts["per_class"])
    return text if present == len(head.names) else f"{text}, of which the scored images have {present:,}"


def _unfinished(run: Recorded) -> str:
    """The summary's own message is for the run's user, and names paths and hosts."""
    summary = run.summary
    if summary.get("status") == Status.FINISHED:
        return ""
    if not summary.get("status"):
        return "The run has no summary, so it may still be training."
    return (
        f"The run {summary['status']} at step {summary.get('step') or 0:,}. Its reason: {summary.get('stop_reason')}."
    )


def _shareable(text: str, found: Evaluation) -> str:
    dataset = found.facts["dataset"]
    paths = [found.facts["model"], *(str(run.path) for run in found.runs)]
    return anonymous_text(hide_credentials(text), paths).replace(dataset, anonymous_name(dataset))
