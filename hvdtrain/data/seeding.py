"""The global generators, which a user's code draws from. They are seeded anew for each step, and for each sample."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

_one_sample_at_a_time = threading.Lock()


def seed_generators(parts: list[int], device: torch.device) -> None:
    """Dropout, and whatever else is drawn, then depends on these numbers alone."""
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    _seed_on_host(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For a loader's threads, which share the generators. The step must not run meanwhile."""
    with _one_sample_at_a_time:
        _seed_on_host(seed)
        yield


def draws(work: Callable[[], object]) -> bool:
    before = _states()
    work()
    return _states() != before


def _seed_on_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
