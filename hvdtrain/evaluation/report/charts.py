"""Places points and ticks in percent of a chart, so that the browser can stretch it while its text keeps its size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_LINE_POINTS = 300
MAX_MARKERS = 30
INTERVALS = 4  # between ticks, or fewer
MARGIN = 0.04
Values = Sequence[float] | np.ndarray


class Series(NamedTuple):
    name: str
    style: str  # a class in page.css
    x: Values
    y: Values
    is_joined: bool = True


class Path(NamedTuple):
    style: str
    commands: str  # SVG's


class Axis(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: np.ndarray) -> "Axis":
        low = float(values.min())
        high = float(values.max())
        is_flat = math.isclose(low, high, rel_tol=1e-6)
        margin = (abs(high) / 10 or 1) if is_flat else MARGIN * (high - low)
        return cls(low - margin, high + margin)

    def place(self, value: float) -> float:
        return round(100 * (float(value) - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        least = (self.high - self.low) / (INTERVALS + 1)
        power = 10 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
        numbers = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.place(number * step), f"{number * step:.7g}") for number in numbers]


class Chart(NamedTuple):
    title: str
    x_label: str
    x: Axis
    y: Axis
    paths: list[Path]
    legend: dict[str, str]  # each name's style


def chart(title: str, x_label: str, series: Sequence[Series], mark: float | None = None) -> Chart | None:
    """None if there is nothing to draw. `mark` is the epoch of the scored weights."""
    drawn = [_thinned(each) for each in series if len(each.x)]
    if not drawn:
        return None
    x = Axis.around(np.concatenate([each.x for each in drawn]))
    y = Axis.around(np.concatenate([each.y for each in drawn]))
    paths = [path for each in drawn for path in _paths(each, x, y)]
    legend = {each.name: each.style for each in drawn if each.name}
    if mark is not None:
        paths.insert(0, Path("guide", f"M{x.place(mark)} 0V100"))
        legend["scored weights"] = "guide"
    return Chart(title, x_label, x, y, paths, legend)


def _thinned(series: Series) -> Series:
    """A long line is drawn through the means of neighbouring points."""
    if not series.is_joined or len(series.x) <= MAX_LINE_POINTS:
        return series
    parts = np.array_split(np.column_stack([series.x, series.y]), MAX_LINE_POINTS)
    means = np.array([part.mean(0) for part in parts])
    return series._replace(x=means[:, 0], y=means[:, 1])


def _paths(series: Series, x: Axis, y: Axis) -> list[Path]:
    points = [f"{x.place(across)} {100 - y.place(up):.2f}" for across, up in zip(series.x, series.y, strict=True)]
    paths = [Path(series.style, "M" + "L".join(points))] if series.is_joined else []
    if not series.is_joined or (len(points) <= MAX_MARKERS and series.style != "guide"):
        paths.append(Path(f"{series.style} dots", "".join(f"M{point}h0" for point in points)))
    return paths
