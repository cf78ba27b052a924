"""Prints the settings in which runs differ, their metrics over seeds and folds, and which is better."""

import csv
import io
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdtrain import extras
from hvdtrain.commands import paper_table
from hvdtrain.commands.arguments import Parser, path
from hvdtrain.commands.tables import aligned, as_typed
from hvdtrain.components.factories import GIVEN_IN_PYTHON
from hvdtrain.errors import UserError, missing_path
from hvdtrain.evaluation.output_files import OutputFiles
from hvdtrain.files import atomic_write, writing
from hvdtrain.runs import curves, standing
from hvdtrain.runs.comparison import Cells, Compared, Comparison
from hvdtrain.runs.evaluations import SPLITS
from hvdtrain.runs.finding import runs_under
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import printable, show
from hvdtrain.spreadsheet import as_text
from hvdtrain.tasks.metric import SMALL
from hvdtrain.tasks.names import METRICS

STDOUT = "-"
MOST_SETTING_COLUMNS = 5
PERCENTAGES = {metric.short_name for metrics in METRICS.values() for metric in metrics if metric.is_percentage}


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("compare", __doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=path, help="runs, or folders to search")
    parser.add_argument("--sort", metavar="COLUMN", help="sort by a setting, or by a metric with the best run first")
    parser.add_argument(
        "--csv", metavar="FILE", nargs="?", const=STDOUT, help="write the table as CSV; without FILE, print the CSV"
    )
    parser.add_argument("--metrics", metavar="A,B", default="", help="the metrics to show and to compare")
    parser.add_argument(
        "--table", metavar="FILE", type=path, help="write the metrics' means as a .csv, .md or .tex table"
    )
    parser.add_argument("--plot", metavar="FILE", type=path, help="draw the curves into a .png, .svg or .pdf")
    options = parser.parse(arguments)
    if options.csv and os.path.isdir(options.csv):
        raise UserError(f"--csv {options.csv} is a folder. Name a file after --csv, or put --csv last to print it.")
    if options.table:
        paper_table.check_name(options.table)
    if options.plot:
        if _format_of(options.plot) not in curves.FORMATS:
            raise UserError(f"--plot {options.plot} must end in .png, .svg or .pdf.")
        extras.require("report", "--plot")
    outputs = OutputFiles(
        {
            "--csv": None if options.csv in (None, STDOUT) else path(options.csv),
            "--plot": options.plot,
            "--table": options.table,
        }
    )
    outputs.check_writable()
    folders = _folders(options.runs)
    for folder in folders:
        outputs.protect_run(folder)
    runs = list(_readable(folders))
    if not runs:
        raise UserError("There is no run to compare. Name folders that have config.yaml and checkpoints/ in them.")
    comparison = Comparison(runs, options.sort, options.metrics.replace(",", " ").split())
    print(_as_csv(comparison) if options.csv == STDOUT else _as_table(comparison), end="", flush=True)
    for line in _differences(comparison):
        show(line, file=sys.stderr if options.csv == STDOUT else sys.stdout)
    for warning in comparison.warnings():
        _tell(warning)
    if options.csv not in (None, STDOUT):
        _write(path(options.csv), _as_csv(comparison).encode(errors="backslashreplace"))
    if options.table:
        table = paper_table.render(comparison, options.table)
        _write(options.table, table.encode(errors="backslashreplace"))
    if options.plot:
        _write(options.plot, _as_plot(comparison, _format_of(options.plot)))
    return 0


def _folders(given: list[Path]) -> list[RunFolder]:
    """A path that holds no run is included, so that the user is told why it is skipped."""
    found: dict[str, RunFolder] = {}
    for named in given:
        for run in runs_under([named]) or [RunFolder(named)]:
            found.setdefault(os.path.realpath(run.path), run)
    return list(found.values())


def _readable(runs: list[RunFolder]) -> Iterator[Compared]:
    queue = standing.queue_of(runs)
    for run in runs:
        try:
            if not run.path.exists():
                raise missing_path("The run folder", run.path)
            yield Compared.read(run, standing.inspect(run, queue))
        except UserError as error:
            _tell(f"Skipped {run.path}: {error}")
        except standing.DAMAGE as error:
            _tell(f"Skipped {run.path}: its files are damaged, or are not hvdtrain's ({error}).")


def _differences(comparison: Comparison) -> Iterator[str]:
    """Each set of runs against the first, on each split on which both have been evaluated."""
    first, *others = comparison.experiments or [{}]
    pairs = [
        (other, split)
        for other in others
        for split in SPLITS
        if all(split in run.kept for run in (*first.values(), *other.values()))
    ]
    if not pairs:
        if len(others) == 1 and all(run.settings["model"] != GIVEN_IN_PYTHON for run in first.values()):
            yield ""
            yield "For a paired confidence interval, run `hvdtrain evaluate` on these runs, or on their folder."
        return
    from hvdtrain.evaluation.pairing import verdicts  # it imports torch

    for other, split in pairs:
        yield from ("", *verdicts(first, other, split, comparison.chosen))
    if len(pairs) * len(comparison.chosen) > 1:
        yield ""
        yield "With this many comparisons, allow for chance: about one interval in twenty shows a false difference."


def _as_table(comparison: Comparison) -> str:
    """Where many settings differ, they get a table of their own, with a line for each."""
    apart = comparison.differing if len(comparison.differing) > MOST_SETTING_COLUMNS else []

    def cells(row: Cells) -> dict[str, str]:
        shown = (name for name in row if name not in apart)
        return {name: _show(row[name], "" if name in comparison.differing else name) for name in shown}

    def spread(means: Cells, deviations: Cells) -> dict[str, str]:
        mean = cells(means)
        deviation = cells(deviations)
        labels = ("run", *comparison.differing)
        row = {name: mean[name] for name in labels if name in mean}
        for name in mean:
            if name not in (*labels, "status", "epoch"):
                row[name] = f"{mean[name]} ± {deviation[name]}"
        return row

    tables = []
    if apart:
        setting_rows = []
        for setting in apart:
            values = {name: _show(run.settings.get(setting)) for name, run in comparison.runs.items()}
            setting_rows.append({"": setting} | values)
        tables += [_aligned(setting_rows)]
    tables += [_aligned([cells(row) for row in comparison.rows()])]
    spreads = [spread(means, deviations) for means, deviations in comparison.spreads()]
    if spreads:
        over = " and ".join(f"{name}s" for name in ("seed", "fold") if name in comparison.differing)
        tables += [f"Over {over}, as mean ± standard deviation:\n{_aligned(spreads)}"]
    return "\n".join(tables)


def _aligned(rows: list[dict[str, str]]) -> str:
    return aligned([{"time" if name == "seconds" else name: cell for name, cell in row.items()} for row in rows])


def _show(value: Any, metric: str = "") -> str:
    if value in (None, {}):
        return "-"
    if not isinstance(value, int | float) or not metric:
        return printable(as_typed(value))
    if metric == "seconds":
        return format_duration(value)
    if metric.endswith("epoch"):
        return f"{round(value, 2):g}"
    if metric == "images_per_second":
        return f"{value:,.1f}"
    if metric in ("speed_up", "rank_hours") or metric.partition("_")[2] in PERCENTAGES:
        return f"{value:.2f}"
    return f"{value:.4g}" if 0 < abs(value) < SMALL and "loss" not in metric else f"{value:.4f}"


def _as_csv(comparison: Comparison) -> str:
    def cell(value: Any) -> Any:
        return value if value is None or type(value) in (int, float) else as_text(as_typed(value))

    rows = comparison.rows()
    rows += [row for pair in comparison.spreads() for row in pair]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _as_plot(comparison: Comparison, file_format: str) -> bytes:
    labelled = {}
    for name, run in comparison.runs.items():
        settings = "  ".join(f"{setting} {_show(value)}" for setting, value in comparison.settings_of(run).items())
        fits = 0 < len(comparison.differing) <= MOST_SETTING_COLUMNS
        labelled[printable(name) + (f":  {settings}" if fits else "")] = run.lines
    return curves.draw_curves(labelled, file_format)


def _format_of(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")


def _write(file: Path, content: bytes) -> None:
    with writing(file, "file"), atomic_write(file) as output:
        output.write(content)
    _tell(f"Wrote {file}")


def _tell(text: str) -> None:
    show(text, file=sys.stderr)
