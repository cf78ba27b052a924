"""Gives a model's metrics on the validation split, with the warnings that belong to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from hvdtrain.data.loading.plan import Rows
from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.splits.identities import among
from hvdtrain.data.splits.leakage import INFLATED_TOP1, Leakage
from hvdtrain.errors import JobError
from hvdtrain.evaluation.scoring import NO_ANSWER, Answers, Scorer
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.classification.metrics import Totals

ALARMING_SHARE = 0.02  # of unreadable images


@dataclass
class Validator:
    scorer: Scorer
    rows: Rows
    skipped: SkippedImages
    leakage: Leakage = field(default_factory=Leakage)
    split: str = "validation"  # or test, or hold-out
    after_round: Callable[[Answers], None] = lambda answers: None  # every rank calls it

    def run(
        self, model: nn.Module, voter: Callable[[], Votes], doubts: Sequence[str] = ()
    ) -> tuple[dict[str, Any], Totals]:
        """The same on every rank. `doubts` are warnings about `model`."""
        job = self.scorer.job
        num_classes = len(self.scorer.card.classes)
        totals = Totals(num_classes)
        with_leakage = Totals(num_classes)
        with job.heartbeat.doing("validation"):
            for batch, answers in self.scorer.rounds(model, self.rows, voter):
                self.skipped.note(batch.skipped)
                if job.world.sum(torch.tensor([len(self.skipped.unshared)]), "validation.skipped"):
                    self.skipped.share()
                totals.add(without_leaked(answers, self.leakage))
                with_leakage.add(answers)
                self.after_round(answers)
            totals.add_other_ranks(job.world)
            with_leakage.add_other_ranks(job.world)
        if not totals.count:
            raise JobError("None of the validation images is readable. `hvdtrain doctor --check-data` says why.")
        unreadable = len(self.rows) - with_leakage.count
        figures: dict[str, Any] = {**totals.figures(), "val_samples": totals.count, "val_skipped": unreadable}
        figures |= {"val_split": self.split, **self.leakage.facts}
        if len(self.leakage.excluded_rows):
            figures[INFLATED_TOP1] = with_leakage.figures()["val_top1"]
        warnings = [figures.get("val_warning"), *doubts, *self._gaps(totals, unreadable)]
        if any(warnings):
            figures["val_warning"] = " ".join(filter(None, warnings))
        return figures, totals

    def _gaps(self, totals: Totals, unreadable: int) -> Iterator[str]:
        if unreadable > ALARMING_SHARE * len(self.rows):
            yield (
                f"WARNING: {unreadable:,} of {len(self.rows):,} images are unreadable, and are left out of the "
                "metrics. `hvdtrain doctor --check-data` lists them."
            )
        if totals.non_finite:
            yield (
                f"WARNING: The logits for {totals.non_finite:,} of {totals.count:,} images are not finite, "
                "and count as wrong."
            )


def without_leaked(answers: Answers, leakage: Leakage) -> Answers:
    """The leaked images then count for as little as unreadable ones."""
    is_leaked = among(np.asarray(answers.rows), leakage.excluded_rows)
    return replace(
        answers,
        labels=np.where(is_leaked, LEFT_OUT, answers.labels),
        in_top5=answers.in_top5 & ~is_leaked,
        guesses=np.where(is_leaked[:, None], NO_ANSWER, answers.guesses),
    )
