"""Puts every image through a model exactly once, in rounds that all ranks share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from hvdtrain.config import Config
from hvdtrain.data.loading.loader import Batch, Loader
from hvdtrain.data.loading.plan import BatchRequest, Rows, split_evenly, validation_requests
from hvdtrain.data.loading.reader import LEFT_OUT
from hvdtrain.data.loading.transfer import copied_ahead
from hvdtrain.models.card import Card
from hvdtrain.runtime.devices import surviving_out_of_memory
from hvdtrain.runtime.gradients.micro_batches import note_out_of_memory, smaller
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.classification.objective import Objective
from hvdtrain.tasks.classification.tta import WithTta

NO_ANSWER = -1  # the guess where an image is unreadable, or its scores are not finite
NOT_FINITE = "the model's scores for it are not finite"
ROUND_BYTES = 2**22  # a rank's share of a round, unless a pass is larger
ROUND_IMAGES = 2**12  # the same for tiny images, whose answers would outweigh them


class Interrupted(Exception):
    """Raised on every rank, with the reason for stopping."""


@dataclass(frozen=True)
class Answers:
    """What a model made of one rank's share of a round, image by image."""

    rows: np.ndarray
    labels: np.ndarray  # LEFT_OUT for an unreadable image
    losses: np.ndarray
    in_top5: np.ndarray
    guesses: np.ndarray  # images x top: the likeliest classes first
    probabilities: np.ndarray  # theirs
    unreadable: dict[int, str]  # the reason, by row

    def error(self, place: int) -> str:
        """Why an image has no answer, if it has none."""
        return self.unreadable.get(int(self.rows[place]), NOT_FINITE) if self.guesses[place, 0] == NO_ANSWER else ""


@dataclass
class Scorer:
    job: Job
    config: Config
    card: Card
    loader: Loader
    batch_size: int
    label_map: torch.Tensor | None = None  # from the data's classes to the model's, where they differ
    outputs: list[int] | slice | None = None  # those to choose among, if not all; classes then count among them
    top: int = 1  # at most the number of classes

    def rounds(
        self, model: nn.Module, rows: Rows, voter: Callable[[], Votes] = Votes
    ) -> Iterator[tuple[Batch, Answers]]:
        """As many on every rank. Rank by rank and round by round, the images are in the order of `rows`."""
        viewed = WithTta(model, self.card.test_views, self.outputs or slice(None)).eval()
        batches = copied_ahead(self.loader.batches(self._slices(rows)), self.job.topology.device)
        for batch, share in zip(batches, self._slices(rows), strict=True):
            results = self._round(viewed, batch, voter).double().numpy()
            labels, losses, in_top5 = results[:, :3].T
            guesses, probabilities = np.hsplit(results[:, 3:], 2)
            unreadable = {image.row: image.reason for image in batch.skipped}
            whole = labels.astype(int), losses, in_top5.astype(bool), guesses.astype(int)
            yield batch, Answers(share.rows, *whole, probabilities, unreadable)

    def on_root(self, take_in: Callable[[list[Answers]], None]) -> Callable[[Answers], None]:
        """A function that every rank calls with its answers, and that hands the whole round's to rank 0."""

        def gather(answers: Answers) -> None:
            shares = self.job.world.gather(answers, "answers")
            self.job.world.on_root(lambda: take_in(shares), "answers.taken")

        return gather

    def _slices(self, rows: Rows) -> Iterator[BatchRequest]:
        world = self.job.world
        side = self.card.crop
        per_rank = max(self.batch_size, min(ROUND_IMAGES, ROUND_BYTES // (3 * side**2)))
        return validation_requests(rows, per_rank, world.rank, world.size, side)

    def _round(self, model: nn.Module, batch: Batch, voter: Callable[[], Votes]) -> torch.Tensor:
        """The ranks meet after each round, as after a step, so that they can stop or shrink together."""
        while True:
            results, ran_out = surviving_out_of_memory(lambda: self._passes(model, batch))
            own = voter()
            own.out_of_memory = int(results is None)
            total = votes.count(self.job.world, own, name="validation.votes").votes
            if total.stop_reason:
                raise Interrupted(total.stop_reason)
            if results is not None and not total.out_of_memory:
                return results
            size = smaller(self.batch_size, self.batch_size, floor=1)
            self.batch_size = note_out_of_memory(self.job, ran_out, "in validation", size)

    def _passes(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        if not len(batch.labels):
            return torch.empty(0, 3 + 2 * self.top)
        parts = split_evenly(len(batch.labels), self.batch_size)
        return torch.cat([self._score(model, batch, part) for part in parts]).cpu()

    @torch.no_grad()
    def _score(self, model: nn.Module, batch: Batch, part: slice) -> torch.Tensor:
        """The columns of Answers in one tensor, so that a round waits for the device once."""
        self.job.heartbeat.beat()
        device = self.job.topology.device
        labels = batch.labels[part].to(device)
        readable = labels != LEFT_OUT
        labels = labels * readable  # any class will do for the others
        if self.label_map is not None:
            labels = self.label_map.to(device)[labels]
        scored = Objective(self.config, self.card, device).score(model, Batch(batch.images[part], labels))
        best, guesses = _largest(scored.scores, self.top)
        answered = readable & best[:, 0].isfinite()  # NaN counts as the largest
        columns = [labels.where(readable, LEFT_OUT), scored.losses, scored.hits(top=5) & answered]
        columns += [guesses.where(answered[:, None], NO_ANSWER), scored.scores.softmax(1).gather(1, guesses)]
        return torch.column_stack([column.float() for column in columns])


def _largest(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of equal scores the first class wins, which topk does not promise."""
    values, classes = scores.max(1, keepdim=True) if count == 1 else scores.sort(dim=1, descending=True, stable=True)
    return values[:, :count], classes[:, :count]
