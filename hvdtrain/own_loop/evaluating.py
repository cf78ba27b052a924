"""run.evaluate(): every sample through a function exactly once, in batches that do not depend on the ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hvdtrain.errors import UserError
from hvdtrain.own_loop.batches import arguments_for, count_samples, on_device, unpacked
from hvdtrain.own_loop.loading import Request, Source
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.seeding import seed_generators
from hvdtrain.runtime.supervision import votes
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.votes import Votes


@torch.no_grad()
def evaluate(
    job: Job,
    function: Callable[..., torch.Tensor],
    data: Source | Sequence[Any],
    batch_size: int,
    seed: list[int],
    vote: Callable[[], Votes],
) -> torch.Tensor:
    world = job.world
    samples = data.samples if isinstance(data, Source) else count_samples(data)
    batches = [slice(start, min(start + batch_size, samples)) for start in range(0, samples, batch_size)]
    own = batches[world.rank :: world.size]
    arguments = _arguments(job, data, own, seed)
    outputs = []
    with job.heartbeat.doing(Phase.VALIDATING):
        for turn in range(len(batches[:: world.size])):
            if turn < len(own):
                rows = own[turn]
                given = next(arguments)
                seed_generators([*seed, rows.start], job.topology.device)
                outputs.append(_per_sample_output(function(*given), rows.stop - rows.start))
            votes.count(world, vote(), name="validation.votes").votes.raise_if_stopped()
        of_ranks = world.gather([each.cpu() for each in outputs], "outputs")
    return torch.cat([of_ranks[number % world.size][number // world.size] for number in range(len(batches))])


def _arguments(job: Job, data: Source | Sequence[Any], batches: list[slice], seed: list[int]) -> Iterator[list[Any]]:
    device = job.topology.device
    if not isinstance(data, Source):
        return (arguments_for(data, rows, device) for rows in batches)
    requests = (Request(list(range(rows.start, rows.stop)), [*seed, rows.start, 1]) for rows in batches)
    return (on_device(unpacked(collated), device) for collated in data.load(requests))


def _per_sample_output(output: Any, samples: int) -> torch.Tensor:
    """A copy, since a view would take all of its tensor to the other ranks."""
    if not isinstance(output, torch.Tensor) or output.shape[:1] not in ((), (samples,)):
        raise UserError(
            "The function of run.evaluate() must return a tensor with a row for each sample, or their mean."
        )
    return (output if output.ndim else output.expand(samples)).clone(memory_format=torch.contiguous_format)
