"""Cells that hold numbers, as spreadsheets and scripts write them."""

import math
import re
from collections.abc import Sequence

import numpy as np

from hvdtrain.data.formats.reading import YES_OR_NO
from hvdtrain.errors import UserError

NO_VALUE = re.compile(r"|na|n/a|#n/a|nan|<na>|null|\?|#[a-z/0]+[!?]", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
MINUS_SIGN = "\u2212"


def is_missing(cell: str) -> bool:
    return bool(NO_VALUE.fullmatch(cell))


def read_numbers(cells: Sequence[str], subject: str, fix: str) -> np.ndarray:
    """A missing one is NaN. An error is `subject`, the cell, and `fix`."""
    with_comma = [cell for cell in cells if "," in cell and NUMBER.fullmatch(cell)]
    if with_comma and (all(map(MAY_BE_THOUSANDS.fullmatch, with_comma)) or any("." in cell for cell in cells)):
        raise UserError(
            f"{subject} {with_comma[0]!r}, whose comma may mark decimals or thousands. "
            "Write decimals with a point, and thousands without a separator."
        )

    def read(cell: str) -> float:
        plain = cell.replace(MINUS_SIGN, "-")
        if NUMBER.fullmatch(plain):
            return float(plain.replace(",", "."))
        if cell.lower() in YES_OR_NO:
            return float(YES_OR_NO[cell.lower()])
        if is_missing(cell) or cell == "None":
            return math.nan
        raise UserError(f"{subject} {cell!r:.50}, which is not a number. {fix}")

    return np.fromiter(map(read, cells), np.float64, len(cells))
