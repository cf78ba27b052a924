"""What docs/architecture.md says of the code, where an import rule cannot hold it."""

import inspect
import re

from torch.nn.functional import cross_entropy

from hvdtrain import load_config, train
from tests.support.jobs import PROJECT

PACKAGE = PROJECT / "hvdtrain"


def files_that_match(pattern, *outside):
    sources = (path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".html"))
    names = (str(path.relative_to(PACKAGE)) for path in sources if re.search(pattern, path.read_text()))
    return {name for name in names if not name.startswith(outside)}


def test_only_the_task_names_its_metrics():
    """The two are public names: the default of --best-by, and a field of Result."""
    assert files_that_match(
        r"top-?[15]", "tasks/classification", "tasks/names.py", "evaluation/report/metrics.py", "migrations"
    ) == {
        "config/schema.py",
        "api.py",
    }


def test_only_the_migrations_speak_of_earlier_releases():
    earlier = r"(?i)\b(older|earlier|first|second) (release|run|script)|release 0\."
    assert not files_that_match(earlier, "migrations")


def test_the_loss_is_three_calls_below_the_loop(digits):
    stacks = []

    def loss(logits, labels, images):
        stacks.append([frame.frame.f_code.co_qualname for frame in inspect.stack(0)[1:4]])
        return cross_entropy(logits, labels, reduction="none")

    train(load_config("mnist.yaml", data_dir=digits, max_steps=1, batch_size=256), loss=loss)
    assert stacks[-1] == ["Task.forward", "Trainer.step", "Loop.run"]
