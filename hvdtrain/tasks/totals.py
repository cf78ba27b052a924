"""What each task's metrics are computed from. The images may be added in any order, and on any rank."""

from typing import Any

import numpy as np
import torch

from hvdtrain.runtime.ranks.world import World
from hvdtrain.tasks.outputs import Head, Outputs
from hvdtrain.tasks.ranking import Areas, Ranking


class Totals:
    """Each attribute that is an array is a sum over images, with addends that sum to the same bits in any order."""

    def __init__(self, head: Head, ranks_images: bool) -> None:
        self.head = head
        self.ranking = Ranking(len(head.names)) if ranks_images else None
        self.areas: Areas | None = None
        self._count = np.zeros(())
        self._non_finite = np.zeros(())

    @property
    def count(self) -> int:
        return int(self._count)

    @property
    def non_finite(self) -> int:
        return int(self._non_finite)

    def judge(self, outputs: Outputs) -> Any:
        """What `add` needs of each image: a named tuple of arrays, with `has_answer`. It can be resampled."""
        return outputs

    def add(self, judged: Any) -> None:
        self._count += len(judged.has_answer)
        self._non_finite += (~judged.has_answer).sum()

    def finish(self, world: World | None = None) -> None:
        """Call it once, before any result is read. With a world, it takes in the other ranks' images."""
        if world:
            arrays = [each for each in vars(self).values() if isinstance(each, np.ndarray)]
            summed = world.sum(torch.from_numpy(np.concatenate(arrays, axis=None)), "validation")
            for array, total in zip(arrays, summed.split([array.size for array in arrays]), strict=True):
                array[...] = total.numpy().reshape(array.shape)
        if self.ranking:
            self.areas = self.ranking.areas(world)
            self.ranking = None

    def metrics(self) -> dict[str, float]:
        raise NotImplementedError

    def plain_interval(self) -> list[float]:
        """Of the main metric, where a formula gives one for independent images."""
        return []

    def per_class(self) -> dict[str, np.ndarray]:
        """Columns with a row for each class, label or target. `samples` is among them."""
        raise NotImplementedError


def percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Zero where there is no whole."""
    return 100 * part / np.maximum(whole, 1)


def mean_where_defined(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan
