"""Gives a model's figures on the validation split, with the warnings that belong to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hvdtrain.data.plan import Rows
from hvdtrain.errors import JobError
from hvdtrain.evaluation.figures import Totals
from hvdtrain.evaluation.scoring import Answers, Scorer
from hvdtrain.job.unreadable import SkippedImages
from hvdtrain.job.votes import Votes

ALARMING_SHARE = 0.02  # of unreadable images


@dataclass
class Validator:
    scorer: Scorer
    rows: Rows
    skipped: SkippedImages
    overlap: dict[str, Any] = field(default_factory=dict)  # with the training images; it goes with every figure
    doubts: Sequence[str] = ()  # so do these warnings
    after_round: Callable[[Answers], None] = lambda answers: None  # every rank calls it

    def run(
        self, model: nn.Module, ballot: Callable[[], Votes], doubts: Sequence[str] = ()
    ) -> tuple[dict[str, Any], Totals]:
        """The same on every rank. `doubts` are about `model`."""
        job, totals = self.scorer.job, Totals(len(self.scorer.card.classes))
        with job.pulse.doing("validation"):
            for batch, answers in self.scorer.rounds(model, self.rows, ballot):
                self.skipped.note(batch.skipped)
                if job.world.sum(torch.tensor([len(self.skipped.unshared)]), "validation.skipped"):
                    self.skipped.share()
                totals.add(answers)
                self.after_round(answers)
            totals.add_other_ranks(job.world)
        if not totals.count:
            raise JobError("None of the validation images is readable. `hvdtrain doctor --check-data` says why.")
        counts = {"val_samples": totals.count, "val_skipped": len(self.rows) - totals.count}
        figures = {**totals.figures(), **counts, **self.overlap}
        warnings = [figures.get("val_warning"), *self.doubts, *doubts, *self._gaps(totals.count, totals.non_finite)]
        if any(warnings):
            figures["val_warning"] = " ".join(filter(None, warnings))
        return figures, totals

    def _gaps(self, scored: int, non_finite: int) -> Iterator[str]:
        if len(self.rows) - scored > ALARMING_SHARE * len(self.rows):
            yield (
                f"WARNING: This figure rests on {scored:,} of {len(self.rows):,} images; the others are unreadable. "
                "`hvdtrain doctor --check-data` lists them."
            )
        if non_finite:
            yield f"WARNING: The scores for {non_finite:,} of {scored:,} images are not finite, and count as wrong."
