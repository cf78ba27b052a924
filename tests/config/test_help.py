"""The help, the reference page, and the answers to flags that are not ours."""

import re
from pathlib import Path

import pytest
import yaml

from hvdtrain import UserError, load_config
from hvdtrain.commands import train
from hvdtrain.config import foreign, reference
from hvdtrain.config.flags import parse_flags
from hvdtrain.config.schema import SETTINGS
from hvdtrain.errors import did_you_mean
from tests.support.jobs import PROJECT


def test_the_help_leads_with_a_dozen_flags_and_fits_100_columns(capsys):
    train.main(["--help"], signals=None)
    printed = capsys.readouterr().out
    lead = re.findall(r"(?m)^  (--\S+)", printed.partition("All flags")[0])
    assert len(lead) == 12
    assert {"--config", "--data-dir", "--lr", "--run-dir"} <= set(lead)
    assert max(map(len, printed.splitlines())) <= 100


def test_the_reference_page_is_current():
    committed = (PROJECT / "docs/reference/settings.md").read_text()
    assert committed == reference.page(), "Run: python -m hvdtrain.config.reference > docs/reference/settings.md"


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("--amp", "Use --precision bf16"),
        ("--resume last.pth", "Use --run-dir RUN"),
        ("--opt adamw", "Use --optimizer adamw."),
        ("--data-path=images", "Use --data-dir images."),
        ("--accumulate_grad_batches 4", "Use --global-batch-size"),
        ("--trainer.max_epochs 3", "Use --epochs 3."),
        ("-j 4", "Write --num-workers N"),
        ("--pretrained --epochs 3", "Name the weights"),
    ],
)
def test_another_trainer_s_flag_is_answered_with_ours(line, answer):
    with pytest.raises(UserError, match=re.escape(answer)):
        parse_flags(line.split())


def test_the_answers_hide_no_setting_and_name_only_flags_that_exist():
    assert not set(foreign.REPLACED) & set(SETTINGS)
    texts = [*foreign.REPLACED.values(), *(setting.metadata["help"] for setting in SETTINGS.values())]
    named = {name.replace("-", "_") for name in re.findall(r"--([a-z][\w-]*)", " ".join(texts))}
    unknown = {name for name in named if name not in SETTINGS and name.removeprefix("no_") not in SETTINGS}
    assert unknown == {"config", "from", "gloo"}


@pytest.mark.parametrize(
    ("typed", "guess"),
    [
        ("--epoch", "--epochs"),
        ("--sede", "--seed"),
        ("--sead", "--seed"),
        ("--warmup", "--warmup-epochs"),
        ("--save", None),
        ("--cooldown-epochs", None),
        ("--scale-bias", None),
    ],
)
def test_a_guess_is_offered_only_when_it_is_close(typed, guess):
    known = ["--epochs", "--seed", "--warmup-epochs", "--lr-milestones", "--scale-lr"]
    assert did_you_mean(typed, known) == (f" Did you mean {guess}?" if guess else "")


def test_a_dry_run_leads_with_what_differs_from_the_recipe_and_is_a_config(mnist_flags, hvdtrain):
    Path("mine.yaml").write_text("seed: 7\n")
    printed = hvdtrain("train", *mnist_flags, "--config", "mine.yaml", "--lr", 0.125, "--dry-run").out
    assert printed.startswith("# Settings that differ from the recipe mnist:")
    changed = yaml.safe_load(printed.partition("# All other settings")[0])
    assert (changed["lr"], changed["seed"]) == (0.125, 7)
    assert "model" not in changed
    Path("printed.yaml").write_text(printed.partition("\n\n")[0])
    assert load_config("printed.yaml").as_dict() == yaml.safe_load(Path("printed.yaml").read_text())
