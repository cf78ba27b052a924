"""An evaluation and its runs as one page, which loads nothing and runs nothing. page.html lays it out."""

from pathlib import Path
from typing import Any

from hvdtrain import extras
from hvdtrain.config.tasks import OUTPUT_WORDS
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report import classes, learning, metrics, overview, pictures, repeating, targets, timing
from hvdtrain.evaluation.report.recorded import Recorded
from hvdtrain.evaluation.suspects import Suspect
from hvdtrain.runtime.text import printable

FLAG = "--report"


def render(found: Evaluation, suspects: list[Suspect] | None) -> str:
    """`suspects` is None where wrong labels were not looked for."""
    jinja2 = extras.load("jinja2", FLAG)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    task = found.facts["task"]
    runs = [Recorded.read(run) for run in found.runs]
    return environment.get_template("page.html").render(
        task=task,
        words=OUTPUT_WORDS[task],
        overview=overview.describe(found, runs),
        metrics=metrics.describe(found, runs),
        learning=learning.describe(found, runs),
        table=classes.table(found),
        confusions=classes.confusions(found),
        scatter=targets.predicted_against_true(found),
        mistakes=pictures.of_mistakes(found),
        suspects=None if suspects is None else pictures.of_suspects(found, suspects),
        timing=timing.describe(runs),
        repeating=repeating.describe(found, runs),
    )


def _visible(value: Any) -> Any:
    """A name may hold control characters, or bytes that are not UTF-8. The templates' own markup is a subclass."""
    return printable(value) if type(value) is str else value
