"""Finds the random number generators of a user's component."""

import random
from typing import Any

import numpy as np
import torch

from hvdtrain.components.references import all_references, walk
from hvdtrain.runtime.seeding import Generator


def own_generators(component: Any) -> list[Generator]:
    """Those that it holds or names. Unless they are seeded, every worker and every resume repeats their draws."""
    shared = [random.seed.__self__, np.random.get_state.__self__, torch.default_generator]  # type: ignore[attr-defined]
    found = {id(thing): thing for _, thing in walk(component, all_references) if isinstance(thing, Generator)}
    return [generator for generator in found.values() if generator not in shared]
