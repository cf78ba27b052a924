"""Shows how a data set is read, without training: its format, splits, classes, duplicates and excluded files."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from hvdtrain.commands.arguments import Parser, path
from hvdtrain.commands.data_flags import add_data_flags, request_from
from hvdtrain.config.tasks import OUTPUT_WORDS
from hvdtrain.evaluation.output_files import OutputFiles
from hvdtrain.files import atomic_write, writing
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import join_lines, keep_lines, printable

SHOWN_CLASSES = 40
COUNTED = {"files": "files, including tables and archives", "members": "archive members", "rows": "table rows"}


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("inspect", __doc__)
    parser.add_argument("data", nargs="?", type=path, metavar="DATA", help="the data set, as for --data-dir")
    add_data_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON, with every class")
    parser.add_argument(
        "--contact-sheet", type=path, metavar="FILE.png", help="save a picture with a few images of each class"
    )
    options = parser.parse(arguments)
    request = request_from(options, options.data)
    from hvdtrain.data.index_cache import open_or_build
    from hvdtrain.data.splits import duplicates
    from hvdtrain.data.splits.choosing import DEFAULT_HOLDOUT
    from hvdtrain.data.tools import contact_sheet, report
    from hvdtrain.runtime.console import Console

    console = Console(speaks=True, width=None, stream=sys.stderr)
    index = open_or_build(request, lambda files: console.busy(f"Indexing the data: {files:,} files so far"))
    OutputFiles({"--contact-sheet": options.contact_sheet}).protect_data(index)
    facts = report.describe(index)
    facts["copies"] = duplicates.find(index)
    lines = report.short_form(index)
    if not index.val_rows:
        lines.append(f"There is no validation split, so training holds out about {DEFAULT_HOLDOUT:.0%} of the images.")
    if facts["validates_on_test"]:
        lines.append(
            "There is no validation split, so training validates on the test split, unless you hold images out."
        )
    lines += [*duplicates.describe(facts["copies"]), *_details(facts)]
    print(json.dumps(facts, indent=2) if options.json else join_lines(lines))
    if options.contact_sheet:
        sheet = contact_sheet.draw(index)
        is_jpeg = options.contact_sheet.suffix.lower() in (".jpg", ".jpeg")
        with writing(options.contact_sheet, "file"), atomic_write(options.contact_sheet) as file:
            sheet.save(file, "JPEG" if is_jpeg else "PNG")
    return 0


def _details(facts: dict[str, Any]) -> list[str]:
    account = [["found", "used", "left out", ""]]
    for unit, counts in facts["account"].items():
        account.append([f"{counts['found']:,}", f"{counts['used']:,}", f"{counts['left_out']:,}", COUNTED[unit]])
    columns = [name for name in facts["classes"][0] if name != "class"]
    classes = [[*columns, OUTPUT_WORDS[facts["task"]][0]]]
    for each in facts["classes"][:SHOWN_CLASSES]:
        cells = (f"{each[name]:,}" if isinstance(each[name], int) else f"{each[name]:.4g}" for name in columns)
        classes.append([*cells, printable(each["class"])])
    lines = ["", _table(account), "", _table(classes)]
    if rest := facts["classes"][SHOWN_CLASSES:]:
        sizes = [each["train"] + each["val"] for each in rest]
        lines.append(f"and {len(rest):,} more, of {min(sizes):,} to {max(sizes):,} images; --json gives all.")
    return lines


def _table(rows: list[list[str]]) -> str:
    """Each row has counts, and then the name of what they count."""
    from tabulate import tabulate

    num_counts = len(rows[0]) - 1
    alignment = ["right"] * num_counts + ["left"]
    return keep_lines(tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=alignment))
