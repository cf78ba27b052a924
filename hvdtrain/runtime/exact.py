"""Sums that have the same bits in any order.

Floats that are all multiples of one power of two add up without rounding, for as long as the sum has under 53 bits.
So addends are rounded to such a grid, and summed in fp64.
"""

from typing import TypeVar

import numpy as np
import torch

Values = TypeVar("Values", torch.Tensor, np.ndarray)

METRIC_BITS = 24  # after the binary point, so sums are exact up to 5e8
STATISTIC_BITS = 30  # up to 8e6
GRADIENT_BITS = 48  # up to 16. Above that, only an addend 2**29 times smaller than the sum is rounded


def on_grid(values: Values, bits: int) -> Values:
    """Rounds fp64 values to multiples of 2**-bits."""
    return (values * 2.0**bits).round() / 2.0**bits


def move_gradients_to_grid(gradients: list[torch.Tensor]) -> None:
    """In place and in their own type, which is the same for all. Adding the constant pushes out the lowest bits."""
    constant = 1.5 * 2.0**-GRADIENT_BITS / torch.finfo(gradients[0].dtype).eps
    torch._foreach_add_(gradients, constant)
    torch._foreach_sub_(gradients, constant)
