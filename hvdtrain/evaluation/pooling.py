"""The folds of a cross-validation as one evaluation, in which each image is scored by the run that held it out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.errors import UserError
from hvdtrain.evaluation import results
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.scored import MAX_LOGITS, Scored
from hvdtrain.tasks.classification.confusions import Confusions
from hvdtrain.tasks.evaluator import Evaluator
from hvdtrain.tasks.names import MAIN_METRIC


def pooled(folder: Path, folds: Sequence[Evaluation]) -> Evaluation:
    parts = [fold.scored for fold in folds if fold.scored]
    if len(parts) < len(folds):
        raise UserError(f"A fold has over {MAX_LOGITS:,} logits, which is too many to pool. Evaluate each fold's run.")
    if not all("fold" in fold.facts for fold in folds):
        raise UserError(f"The runs in {folder} were not scored on their own folds. Evaluate each without other data.")
    scored = Scored.pooled(parts)
    if len(set(scored.outputs.rows.tolist())) < len(scored.images):
        raise UserError(f"The folds in {folder} share images, so they come from different splits. Train them again.")
    head = scored.head
    evaluator = Evaluator(head, len(scored.images))
    evaluator.update(scored.outputs)
    totals = evaluator.totals
    totals.finish()
    confusions = Confusions()
    if head.task == CLASSIFICATION:
        confusions.add(scored.outputs)
    first = folds[0].facts
    main = MAIN_METRIC[head.task]
    of_folds = ", ".join(main.format(fold.facts[main.name]) for fold in folds)
    warnings = dict.fromkeys(fold.facts["val_warning"] for fold in folds if "val_warning" in fold.facts)
    facts: dict[str, Any] = {
        "model": str(folder),
        "step": None,
        **{name: first[name] for name in ("task", "dataset", "folds", "val_split")},
        **totals.metrics(),
        "val_samples": totals.count,
        **{name: sum(fold.facts.get(name, 0) for fold in folds) for name in ("val_skipped", "skipped_images")},
        **({"val_warning": " ".join(warnings)} if warnings else {}),
        "notes": [
            "Each image was scored by the last weights of the run that held it out.",
            f"Fold by fold, {main.label} is {of_folds}.",
            *_leakage(folds),
            *(note for note in first["notes"] if note.startswith("Images:")),
        ],
        **results.details(totals, confusions, scored),
    }
    return Evaluation(facts, totals, confusions, scored, folds[0].source, [run for fold in folds for run in fold.runs])


def _leakage(folds: Sequence[Evaluation]) -> list[str]:
    said = ((fold.facts["fold"], MAIN_METRIC[fold.facts["task"]].describe_leakage(fold.facts)) for fold in folds)
    return [f"In fold {number}, {text}" for number, text in said if text]
