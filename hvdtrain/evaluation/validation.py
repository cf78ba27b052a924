"""Gives a model's metrics on the validation split, with the warnings that belong to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hvdtrain.data.loading.plan import Rows
from hvdtrain.data.loading.unreadable import SkippedImages
from hvdtrain.data.splits.leakage import Leakage
from hvdtrain.errors import JobError
from hvdtrain.evaluation.inference import Inference
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.evaluator import Evaluator
from hvdtrain.tasks.outputs import Outputs

ALARMING_FRACTION = 0.02  # of unreadable images


@dataclass(frozen=True)
class Validator:
    inference: Inference
    rows: Rows
    skipped: SkippedImages
    leakage: Leakage = field(default_factory=Leakage)
    split: str = "validation"  # or test, or hold-out

    def run(
        self,
        model: nn.Module,
        evaluator: Evaluator,
        vote: Callable[[], Votes] = Votes,
        about_model: Sequence[str] = (),  # warnings
        after_round: Callable[[Outputs], None] = lambda outputs: None,  # every rank calls it
    ) -> dict[str, Any]:
        """The same on every rank."""
        job = self.inference.job
        with job.heartbeat.doing(Phase.VALIDATING):
            for done in self.inference.rounds(model, self.rows, vote):
                self.skipped.note(done.skipped)
                if job.world.sum(torch.tensor([len(self.skipped.unreported)]), "validation.skipped"):
                    self.skipped.report()
                evaluator.update(done.outputs)
                after_round(done.outputs)
            results = evaluator.compute(job.world)
        if not results["val_samples"]:
            raise JobError("None of the validation images is readable. `hvdtrain doctor --check-data` says why.")
        results |= {"val_split": self.split, **self.leakage.facts}
        warnings = [
            results.get("val_warning"),
            *about_model,
            *self._gaps(results["val_skipped"]),
            *evaluator.warnings(),
        ]
        if any(warnings):
            results["val_warning"] = " ".join(filter(None, warnings))
        return results

    def _gaps(self, unreadable: int) -> Iterator[str]:
        if unreadable > ALARMING_FRACTION * len(self.rows):
            yield (
                f"WARNING: {unreadable:,} of {len(self.rows):,} images are unreadable, and are left out of the "
                "metrics. `hvdtrain doctor --check-data` lists them."
            )
