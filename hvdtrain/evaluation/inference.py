"""Puts every image through a model exactly once, in rounds that all ranks share."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from hvdtrain.data.loading.loader import Batch, Loader
from hvdtrain.data.loading.plan import BatchRequest, Rows, validation_requests
from hvdtrain.data.loading.reader import Skipped
from hvdtrain.data.loading.transfer import copied_ahead
from hvdtrain.runtime.gradients.micro_batches import MicroBatching
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.ranks.world import World
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.votes import Votes
from hvdtrain.tasks.task import Evaluator

T = TypeVar("T")
ROUND_BYTES = 2**22  # of a rank's images in a round, unless a micro-batch is larger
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
    def __init__(self, job: Job, loader: Loader, side: int, micro_batch_size: int) -> None:
        self.job = job
        self._loader = loader
        self._side = side
        self._micro_batching = MicroBatching(job.world, job.console.say, micro_batch_size)

    def rounds(
        self, model: nn.Module, evaluator: Evaluator, rows: Rows, vote: Callable[[], Votes] = Votes
    ) -> Iterator[Round]:
        """As many on every rank. Rank by rank and round by round, the images are in the order of `rows`."""
        model.eval()
        per_rank = max(self._micro_batching.size, min(ROUND_IMAGES, ROUND_BYTES // (3 * self._side**2)))
        batches = copied_ahead(self._loader.batches(self._requests(rows, per_rank)), self.job.topology.device)
        for batch, request in zip(batches, self._requests(rows, per_rank), strict=True):
            outputs = self._outputs(model, evaluator, batch, vote)
            yield Round(request.rows, outputs.double().numpy(), batch.skipped)

    def _requests(self, rows: Rows, per_rank: int) -> Iterator[BatchRequest]:
        world = self.job.world
        return validation_requests(rows, per_rank, world.rank, world.size, self._side)

    @torch.no_grad()
    def _outputs(self, model: nn.Module, evaluator: Evaluator, batch: Batch, vote: Callable[[], Votes]) -> torch.Tensor:
        outputs = torch.empty(0, evaluator.columns)
        meet = partial(self._meet, vote)
        size = self._micro_batching.size
        for micro_batches in self._micro_batching.until_they_fit(len(batch), size, "in validation", meet):
            with micro_batches:
                if len(batch):
                    outputs = torch.cat([self._forward(model, evaluator, batch[rows]) for rows in micro_batches]).cpu()
        return outputs

    def _forward(self, model: nn.Module, evaluator: Evaluator, micro_batch: Batch) -> torch.Tensor:
        self.job.heartbeat.beat()
        return evaluator.forward(model, micro_batch)

    def _meet(self, vote: Callable[[], Votes], ran_out_here: bool) -> bool:
        """The ranks meet after each round, as after a step, so that they can stop or shrink together."""
        own = vote()
        own.out_of_memory = int(ran_out_here)
        total = votes.count(self.job.world, own, name="validation.votes").votes
        total.raise_if_stopped()
        return bool(total.out_of_memory)


def hand_to_root(world: World, take_in: Callable[[list[T]], None], answers: T) -> None:
    """Every rank calls it with its answers of a round. Rank 0 takes in those of all."""
    of_all_ranks = world.gather(answers, "answers")
    world.on_root(lambda: take_in(of_all_ranks), "answers.taken")
