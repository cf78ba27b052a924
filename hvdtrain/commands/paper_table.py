"""`compare --table`: a row for each set of runs, with the chosen metrics' means and standard deviations."""

import csv
import io
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdtrain.commands.tables import as_typed
from hvdtrain.errors import UserError
from hvdtrain.runs.comparison import Compared, Comparison, differ_in_test_images, name_of_set
from hvdtrain.runs.evaluations import SPLITS, TEST, VALIDATION
from hvdtrain.runs.history import numbers
from hvdtrain.runtime.text import printable
from hvdtrain.spreadsheet import as_text
from hvdtrain.tasks.metric import PREFIX, Metric
from hvdtrain.tasks.names import find_metric

FORMATS = (".csv", ".md", ".tex")
MARKDOWN = str.maketrans({mark: "\\" + mark for mark in "\\`*_[]<>|&$~!#"})
LATEX = str.maketrans(
    {mark: "\\" + mark for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "*": "{*}"}
    | {"\u00b1": r"$\pm$", "\u00b2": "$^2$"}
)
Results = dict[tuple[str, Metric], list[float]]  # by split and metric, a value for each run of a set


def check_name(file: Path) -> None:
    if file.suffix.lower() not in FORMATS:
        raise UserError(f"--table {file} must end in .csv, .md or .tex.")


def render(comparison: Comparison, file: Path) -> str:
    sets = comparison.experiments
    if not sets:
        raise UserError("--table has a row for each set of finished runs, and none has finished.")
    if differ_in_test_images(run for runs in sets for run in runs.values()):
        raise UserError(
            "These runs were tested on different images, so --table cannot put their results in one column. "
            "Name only the runs that were tested on the same images."
        )
    results = [_results(list(runs.values()), comparison.chosen) for runs in sets]
    columns = list(dict.fromkeys(column for each in results for column in each))
    columns.sort(key=lambda column: SPLITS.index(column[0]))
    shared = [comparison.shared_settings(list(runs.values())) for runs in sets]
    settings = [name for name in comparison.differing if all(name in each for each in shared)]
    is_csv = file.suffix.lower() == ".csv"
    headings, cells = (_csv_headings, _csv_cells) if is_csv else (_headings, _cells)
    text = as_text if is_csv else printable

    def setting_cell(value: Any) -> str:
        return str(value) if is_csv and type(value) in (int, float) else text(as_typed(value))

    rows = [["runs", *settings, "n", *(heading for column in columns for heading in headings(*column))]]
    for runs, own, found in zip(sets, shared, results, strict=True):
        typed = (setting_cell(own[name]) for name in settings)
        values = (cell for column in columns for cell in cells(column[1], found.get(column, [])))
        rows.append([text(name_of_set(runs)), *typed, str(len(runs)), *values])
    if is_csv:
        return _as_csv(rows)
    return _as_markup(rows, is_latex=file.suffix.lower() == ".tex", text_columns=1 + len(settings))


def _results(runs: Sequence[Compared], names: Sequence[str]) -> Results:
    """Only where every run has a value."""
    found: Results = {}
    for split in SPLITS:
        of_runs = [numbers(_of_split(run, split)) for run in runs]
        for name in (name for name in names if all(name in each for each in of_runs)):
            own = Metric(name, name.removeprefix(PREFIX), is_percentage=False)
            found[split, find_metric(runs[0].settings["task"], name) or own] = [each[name] for each in of_runs]
    return found


def _of_split(run: Compared, split: str) -> dict[str, Any]:
    """What `evaluate` has kept; or else the run's last validation, if that was on this split."""
    is_runs_split = split == (TEST if run.validates_on_test else VALIDATION)
    kept = run.kept.get(split, {})
    has_same_weights = kept.get("step", run.summary["step"]) == run.summary["step"]
    return (run.summary if is_runs_split and has_same_weights else {}) | kept


def _headings(split: str, metric: Metric) -> list[str]:
    return [f"{split} {printable(metric.label)}{' (%)' if metric.is_percentage else ''}"]


def _cells(metric: Metric, values: list[float]) -> list[str]:
    return [" \u00b1 ".join(metric.format(each).removesuffix("%") for each in _spread(values)) or "-"]


def _csv_headings(split: str, metric: Metric) -> list[str]:
    return [f"{split}_{metric.short_name}_{kind}" for kind in ("mean", "std")]


def _csv_cells(metric: Metric, values: list[float]) -> list[str]:
    return [*map(repr, _spread(values)), "", ""][:2]


def _spread(values: list[float]) -> list[float]:
    return [statistics.fmean(values), statistics.stdev(values)] if len(values) > 1 else values


def _as_csv(rows: list[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _as_markup(rows: list[list[str]], is_latex: bool, text_columns: int) -> str:
    """The first `text_columns` columns hold text, and the others hold numbers."""
    from tabulate import tabulate

    headings, *body = ([cell.translate(LATEX if is_latex else MARKDOWN) for cell in row] for row in rows)
    alignment = ["left"] * text_columns + ["right"] * (len(headings) - text_columns)
    table_format = "latex_raw" if is_latex else "pipe"
    return tabulate(body, headings, table_format, disable_numparse=True, colalign=alignment) + "\n"
