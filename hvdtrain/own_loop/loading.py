"""Loads a user's data set by the micro-batch, each with a seed of its own, so that no rank or worker changes it."""

import multiprocessing
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from hvdtrain.components.generators import own_generators
from hvdtrain.errors import UserError
from hvdtrain.runtime.forkserver import main_script_hidden
from hvdtrain.runtime.job import Job
from hvdtrain.runtime.seeding import seed_on_host
from hvdtrain.runtime.supervision.heartbeat import Phase

Collate = Callable[[list[Any]], Any]


class Request(NamedTuple):
    indices: list[int]
    seed: list[int]


class _MicroBatches(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset = dataset
        self._collate = collate
        self._generators = own_generators(dataset)

    def __getitem__(self, request: Request) -> Any:  # type: ignore[override]
        seed_on_host(int(np.random.SeedSequence(request.seed).generate_state(1)[0]), self._generators)
        return self._collate([self._dataset[index] for index in request.indices])

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle carries what the main script has defined."""
        return _unpickled, (cloudpickle.dumps((self._dataset, self._collate)),)


def _unpickled(pickled: bytes) -> _MicroBatches:
    return _MicroBatches(*cloudpickle.loads(pickled))


def _as_it_is(collated: Any) -> Any:
    return collated


def _call_if_alive(reference: Callable[[], Callable[[], None] | None]) -> None:
    if method := reference():
        method()


def length_of(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__len__"):
        raise UserError(
            f"A {type(dataset).__name__} cannot be resumed. Give a data set that has a length and an index."
        )
    return len(dataset)


class Source:
    """A data set, with the loader processes that read it."""

    def __init__(self, job: Job, dataset: Any, collate: Collate | None) -> None:
        self.samples = length_of(dataset)
        self.has_default_collate = collate is None
        self._job = job
        self._requests: list[Request] = []
        wanted = job.options.num_workers
        workers = wanted if job.has_forkserver and wanted != "auto" else 0
        self._loader = DataLoader(
            _MicroBatches(dataset, collate or default_collate),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_as_it_is,
            num_workers=workers,
            multiprocessing_context=multiprocessing.get_context("forkserver") if workers else None,
            persistent_workers=bool(workers),
            pin_memory=job.topology.device.type == "cuda",
            generator=torch.Generator(),
        )
        job.cleanup.callback(_call_if_alive, weakref.WeakMethod(self.end_workers))

    def load(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Yields the collated samples of each request, in order. A later call ends this one."""
        self._requests[:] = requests
        with main_script_hidden():
            loaded = iter(self._loader)
        for _ in range(len(self._requests)):
            with self._job.heartbeat.doing(Phase.LOADING_DATA):
                collated = next(loaded)
                self._job.heartbeat.beat()
            yield collated

    def end_workers(self) -> None:
        """The workers ignore the signal that would otherwise end them when Python exits."""
        if shut_down := getattr(self._loader._iterator, "_shutdown_workers", None):
            shut_down()
