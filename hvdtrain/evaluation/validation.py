"""Scores a model on every validation sample exactly once, with all ranks sharing the work."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.data.loader import Batch, Loader
from hvdtrain.data.plan import Rows, even_passes, validation_slices
from hvdtrain.data.reader import LEFT_OUT
from hvdtrain.errors import JobError
from hvdtrain.job import votes
from hvdtrain.job.devices import copied_ahead, surviving_out_of_memory
from hvdtrain.job.lifecycle import Job
from hvdtrain.job.objective import Objective
from hvdtrain.job.shrinking import note_out_of_memory, smaller
from hvdtrain.job.unreadable import SkippedImages
from hvdtrain.job.votes import Votes
from hvdtrain.models.card import Card

ALARMING_SHARE = 0.02  # of unreadable images
NO_ANSWER = -1  # the prediction where the scores are not finite
ROUND_BYTES = 2**22  # a rank's share of a round, unless a pass is larger


class Interrupted(Exception):
    """Raised on every rank, with the reason for stopping."""


@dataclass
class Validator:
    job: Job
    config: Config
    card: Card
    loader: Loader
    rows: Rows
    skipped: SkippedImages
    batch_size: int
    label_map: torch.Tensor | None = None  # from the data's classes to the model's, where they differ
    overlap: dict[str, Any] = field(default_factory=dict)  # with the training images; it goes with every figure
    doubts: Sequence[str] = ()  # so do these warnings

    def run(
        self, model: nn.Module, ballot: Callable[[], Votes], doubts: Sequence[str] = ()
    ) -> tuple[dict[str, Any], Counter[tuple[int, int]]]:
        """The whole split's figures, and this rank's count of each (label, prediction). `doubts` are about `model`."""
        world = self.job.world
        per_rank = max(self.batch_size, ROUND_BYTES // (3 * self.card.crop**2))
        slices = validation_slices(self.rows, per_rank, world.rank, world.size, self.card.crop)
        sums, pairs = torch.zeros(5, dtype=torch.float64), Counter[tuple[int, int]]()
        model.eval()
        with self.job.pulse.doing("validation"):
            for batch in copied_ahead(self.loader.batches(slices), self.job.topology.device):
                label, prediction, loss, in_top1, in_top5 = self._round(model, batch, ballot).unbind(1)
                unanswered = prediction == NO_ANSWER
                sums += torch.tensor([len(label), loss.sum(), in_top1.sum(), in_top5.sum(), unanswered.sum()])
                pairs.update(zip(label.long().tolist(), prediction.long().tolist(), strict=True))
            count, loss_sum, top1, top5, non_finite = world.sum(sums, "validation").tolist()
        if not count:
            raise JobError("None of the validation images is readable. `hvdtrain doctor --check-data` says why.")
        shares = {"val_top1": 100 * top1 / count, "val_top5": 100 * top5 / count}
        counts = {"val_samples": int(count), "val_skipped": len(self.rows) - int(count)}
        figures = {"val_loss": loss_sum / count, **shares, **counts, **self.overlap}
        warnings = [figures.get("val_warning"), *self.doubts, *doubts, *self._gaps(int(count), int(non_finite))]
        if any(warnings):
            figures["val_warning"] = " ".join(filter(None, warnings))
        return figures, pairs

    def _gaps(self, scored: int, non_finite: int) -> Iterator[str]:
        if len(self.rows) - scored > ALARMING_SHARE * len(self.rows):
            yield (
                f"WARNING: This figure rests on {scored:,} of {len(self.rows):,} images; the others are unreadable. "
                "`hvdtrain doctor --check-data` lists them."
            )
        if non_finite:
            yield f"WARNING: The scores for {non_finite:,} of {scored:,} images are not finite, and count as wrong."

    def _round(self, model: nn.Module, batch: Batch, ballot: Callable[[], Votes]) -> torch.Tensor:
        """The ranks meet after each round, as after a step, so that they can stop or shrink together."""
        self.skipped.note(batch.skipped)
        while True:
            results, ran_out = surviving_out_of_memory(lambda: self._passes(model, batch))
            own = ballot()
            own.out_of_memory = int(results is None)
            own.skipped_images = len(self.skipped.unshared)
            total = votes.count(self.job.world, own, name="validation.votes").votes
            if total.skipped_images:
                self.skipped.share()
            if total.stop_reason:
                raise Interrupted(total.stop_reason)
            if results is not None and not total.out_of_memory:
                return results
            size = smaller(self.batch_size, self.batch_size, floor=1)
            self.batch_size = note_out_of_memory(self.job, ran_out, "in validation", size)

    def _passes(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        if not len(batch.labels):
            return torch.empty(0, 5, dtype=torch.float64)
        parts = even_passes(len(batch.labels), self.batch_size)
        results = torch.cat([self._score(model, batch, part) for part in parts]).cpu()
        return results[results[:, 0] == 1, 1:].double()

    @torch.no_grad()
    def _score(self, model: nn.Module, batch: Batch, part: slice) -> torch.Tensor:
        """For each sample: whether it was readable, its label, the prediction, the loss, and top-1 and top-5 hits."""
        self.job.pulse.beat()
        device = self.job.topology.device
        labels = batch.labels[part].to(device)
        readable = labels != LEFT_OUT
        labels = labels * readable  # any class will do for the others
        if self.label_map is not None:
            labels = self.label_map.to(device)[labels]
        scored = Objective(self.config, self.card, device).score(model, Batch(batch.images[part], labels))
        best, prediction = scored.scores.max(1)
        answered = best.isfinite()  # the largest of scores with a NaN among them is NaN
        columns = [readable, labels, prediction.where(answered, NO_ANSWER), scored.losses]
        columns += [scored.hits() & answered, scored.hits(top=5) & answered]
        return torch.stack([column.float() for column in columns], dim=1)
