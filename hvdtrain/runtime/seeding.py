"""The generators that a user's code draws from. They are seeded anew for each step, and for each sample."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
_one_sample_at_a_time = threading.Lock()


def seed_generators(parts: list[int], device: torch.device) -> None:
    """Dropout, and whatever else is drawn, then depends on these numbers alone."""
    seed = int(np.random.SeedSequence(parts).generate_state(1)[0])
    seed_on_host(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_on_host(seed: int, own: Sequence[Generator] = ()) -> None:
    """Seeds the global generators, and gives each of `own` another seed."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for number, generator in enumerate(own, 1):
        _seed(generator, int(np.random.SeedSequence([seed, number]).generate_state(1)[0]))


@contextmanager
def seeded(seed: int, own: Sequence[Generator] = ()) -> Iterator[None]:
    """For a loader's threads, which share the generators. The step must not run meanwhile."""
    with _one_sample_at_a_time:
        seed_on_host(seed, own)
        yield


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
