"""The learning curves of one run or several, as a picture."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

from hvdtrain import extras
from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.runs.history import curve
from hvdtrain.runtime.folder.metrics_lines import Line
from hvdtrain.tasks.names import MAIN_METRIC

FLAG = "--plot"
COLUMNS = 2
FORMATS = ("png", "svg", "pdf")
STYLE = {
    "text.parse_math": False,  # a dollar sign in a name is a dollar sign
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
}
COLOURS = 10
DASHES = ("-", "--", ":", "-.")
MOST_MARKERS = 30
LEGEND_ROW_INCHES = 0.22


def draw_curves(runs: Mapping[str, list[Line]], file_format: str) -> bytes:
    """`runs` are the lines of each run's metrics, by the name that the legend gives it. One run has no legend."""
    matplotlib = extras.load("matplotlib", FLAG)
    picture = io.BytesIO()
    legend_rows = len(runs) if len(runs) > 1 else 0
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        titles = _titles(runs)
        rows = len(titles) // COLUMNS
        size = (3.8 * COLUMNS, 1 + 2.2 * rows + LEGEND_ROW_INCHES * legend_rows)
        figure = extras.load("matplotlib.figure", FLAG).Figure(size, layout="constrained")
        for axes, (name, title) in zip(figure.subplots(rows, COLUMNS, sharex=True).flat, titles.items(), strict=True):
            drawn = [_draw(axes, number, *curve(lines, name)) for number, lines in enumerate(runs.values())]
            axes.set_title(title, loc="left")
            if axes.get_subplotspec().is_last_row():
                axes.set_xlabel("epoch")
        if legend_rows:
            legend = figure.legend(drawn, [" "] * len(runs), loc="outside lower left", frameon=False)
            for text, name in zip(legend.get_texts(), runs, strict=True):
                text.set_text(name)  # given as a label, one that begins with an underscore would be hidden
        figure.savefig(picture, format=file_format, dpi=120, bbox_inches="tight")
    return picture.getvalue()


def _titles(runs: Mapping[str, list[Line]]) -> dict[str, str]:
    logged = {name for lines in runs.values() for line in lines for name in line}
    main = next((each for each in MAIN_METRIC.values() if each.name in logged), MAIN_METRIC[CLASSIFICATION])
    is_test = {line["val_split"] for lines in runs.values() for line in lines if "val_split" in line} == {"test"}
    split = "test" if is_test else "validation"
    return {
        "train_loss": "training loss",
        "val_loss": f"{split} loss",
        main.name: f"{split} {main.label}{', %' if main.is_percentage else ''}",
        "lr": "learning rate",
    }


def _draw(axes: Any, number: int, epochs: list[float], values: list[float]) -> Any:
    dashes = DASHES[number // COLOURS % len(DASHES)]
    marker = "." if len(epochs) <= MOST_MARKERS else ""
    return axes.plot(epochs, values, color=f"C{number % COLOURS}", linestyle=dashes, marker=marker)[0]
