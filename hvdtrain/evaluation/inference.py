"""Puts every image through a model exactly once, in rounds that all ranks share."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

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
from hvdtrain.tasks.model_call import Given, ModelCall
from hvdtrain.tasks.outputs import Outputs, joined

ROUND_BYTES = 2**22  # of a rank's images in a round, unless one batch is larger
ROUND_IMAGES = 2**12  # the same for tiny images


class Round(NamedTuple):
    """This rank's images in one round."""

    outputs: Outputs
    skipped: list[Skipped]


class Inference:
    """The images are cut into batches by `batch_size` alone, since a kernel's rounding depends on its batch."""

    def __init__(self, job: Job, loader: Loader, call: ModelCall, batch_size: int) -> None:
        self.job = job
        self._loader = loader
        self._call = call
        self._batch_size = batch_size

    def rounds(self, model: nn.Module, rows: Rows, vote: Callable[[], Votes] = Votes) -> Iterator[Round]:
        """As many on every rank. Rank by rank and round by round, the images are in the order of `rows`."""
        model.eval()
        world = self.job.world
        size = self._batch_size  # as the batches are dealt, even if a lack of memory makes the calls smaller
        card = self._call.card
        image_bytes = 3 * math.prod(card.shape_for(card.crop)) + 4 * len(card.classes)  # with its logits
        batches_per_rank = max(1, min(ROUND_IMAGES, ROUND_BYTES // image_bytes) // size)
        requests = partial(validation_requests, rows, size, world.rank, world.size, card.crop, batches_per_rank)
        loaded = copied_ahead(self._loader.batches(requests()), self.job.topology.device)
        turns_left = divide_up(len(rows), size * world.size)
        for images, request in zip(loaded, requests(), strict=True):
            turns = min(batches_per_rank, turns_left)
            turns_left -= turns
            outputs = []
            for start in range(0, turns * size, size):
                outputs += self._take_turn(model, images[start : start + size], request.position + start, vote)
            yield Round(self._call.read(images, outputs), images.skipped)

    @torch.no_grad()
    def _take_turn(self, model: nn.Module, images: Batch, position: int, vote: Callable[[], Votes]) -> list[Given]:
        """One batch on every rank. It is empty on a rank that has none left."""
        outputs = []
        for attempt in until_it_fits(self.job.world, "in validation", partial(self._meet, vote), self._make_room):
            with attempt:
                outputs = list(self._outputs(model, images, position))
        return outputs

    def _outputs(self, model: nn.Module, images: Batch, position: int) -> Iterator[Given]:
        for start in range(0, len(images), self._batch_size):
            self.job.heartbeat.beat()
            seed_generators([position + start], self.job.topology.device)  # a model may draw in eval mode too
            yield self._call(model, images[start : start + self._batch_size])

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


def hand_to_root(world: World, take_in: Callable[[Outputs], None], outputs: Outputs) -> None:
    """Every rank calls it with its outputs of a round. Rank 0 takes in those of all."""
    of_all_ranks = world.gather(outputs, "answers")
    world.on_root(lambda: take_in(joined(of_all_ranks)), "answers.taken")
