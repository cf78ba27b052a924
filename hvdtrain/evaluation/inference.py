"""Puts every image through a model exactly once, in rounds that all ranks share."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from hvdtrain.data.loading.loader import Batch, Loader
from hvdtrain.data.loading.plan import Rows, validation_requests
from hvdtrain.data.loading.reader import Skipped
from hvdtrain.data.loading.transfer import copied_ahead
from hvdtrain.runtime.gradients.cut import divide_up
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.out_of_memory import OutOfMemory, Shortage, until_it_fits
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.task import Evaluator

T = TypeVar("T")
ROUND_BYTES = 2**22  # of a rank's images in a round, unless one batch is larger
ROUND_IMAGES = 2**12  # the same for tiny images, whose outputs would outweigh them


class Round(NamedTuple):
    """This rank's images in one round."""

    rows: np.ndarray
    outputs: np.ndarray  # as the evaluator's `forward` gave them
    skipped: list[Skipped]

    @property
    def unreadable(self) -> dict[int, str]:
        return {image.row: image.reason for image in self.skipped}


class Inference:
    """The images are cut into batches by `batch_size` alone, since a kernel's rounding depends on its batch."""

    def __init__(self, job: Job, loader: Loader, side: int, batch_size: int) -> None:
        self.job = job
        self._loader = loader
        self._side = side
        self._batch_size = batch_size

    def rounds(
        self, model: nn.Module, evaluator: Evaluator, rows: Rows, vote: Callable[[], Votes] = Votes
    ) -> Iterator[Round]:
        """As many on every rank. Rank by rank and round by round, the images are in the order of `rows`."""
        model.eval()
        world = self.job.world
        size = self._batch_size  # as the batches are dealt, even if a lack of memory makes the calls smaller
        batches_per_rank = max(1, min(ROUND_IMAGES, ROUND_BYTES // (3 * self._side**2)) // size)
        requests = partial(validation_requests, rows, size, world.rank, world.size, self._side, batches_per_rank)
        loaded = copied_ahead(self._loader.batches(requests()), self.job.topology.device)
        turns_left = divide_up(len(rows), size * world.size)
        for images, request in zip(loaded, requests(), strict=True):
            turns = min(batches_per_rank, turns_left)
            turns_left -= turns
            outputs = []
            for start in range(0, turns * size, size):
                outputs += self._take_turn(
                    model, evaluator, images[start : start + size], request.position + start, vote
                )
            joined = torch.cat(outputs).cpu() if outputs else torch.empty(0, evaluator.columns)
            yield Round(request.rows, joined.double().numpy(), images.skipped)

    @torch.no_grad()
    def _take_turn(
        self, model: nn.Module, evaluator: Evaluator, images: Batch, position: int, vote: Callable[[], Votes]
    ) -> list[torch.Tensor]:
        """One batch on every rank. It is empty on a rank that has none left."""
        outputs = []
        for attempt in until_it_fits(self.job.world, "in validation", partial(self._meet, vote), self._make_room):
            with attempt:
                outputs = list(self._outputs(model, evaluator, images, position))
        return outputs

    def _outputs(self, model: nn.Module, evaluator: Evaluator, images: Batch, position: int) -> Iterator[torch.Tensor]:
        for start in range(0, len(images), self._batch_size):
            self.job.heartbeat.beat()
            seed_generators([position + start], self.job.topology.device)  # a model may draw in eval mode too
            yield evaluator.forward(model, images[start : start + self._batch_size])

    def _make_room(self, shortage: Shortage) -> None:
        half = self._batch_size // 2
        if not half:
            raise OutOfMemory(shortage)
        if self.job.options.deterministic:
            raise OutOfMemory(shortage, f"pass --val-batch-size {half} (that may change the metrics' last bits)")
        self._batch_size = half
        self.job.console.say(f"{shortage.description}. All ranks repeat that work with a batch size of {half}.")

    def _meet(self, vote: Callable[[], Votes], ran_out_here: bool) -> bool:
        """The ranks meet after each batch, as after a step, so that they can stop or shrink together."""
        own = vote()
        own.out_of_memory = int(ran_out_here)
        total = votes.count(self.job.world, own, name="validation.votes").votes
        total.raise_if_stopped()
        return bool(total.out_of_memory)


def hand_to_root(world: World, take_in: Callable[[list[T]], None], answers: T) -> None:
    """Every rank calls it with its answers of a round. Rank 0 takes in those of all."""
    of_all_ranks = world.gather(answers, "answers")
    world.on_root(lambda: take_in(of_all_ranks), "answers.taken")
