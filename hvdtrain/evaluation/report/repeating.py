"""The config file and the commands that repeat the result, and what it was made with."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hvdtrain.components.factories import GIVEN_IN_PYTHON
from hvdtrain.config import Config
from hvdtrain.evaluation.anonymous import anonymous_name, anonymous_value
from hvdtrain.evaluation.evaluate import Evaluation
from hvdtrain.evaluation.report.overview import model_name
from hvdtrain.evaluation.report.recorded import Recorded
from hvdtrain.evaluation.report.wording import is_pooled
from hvdtrain.runs import folds, provenance
from hvdtrain.runs.evaluations import TEST
from hvdtrain.runtime.text import shell_line

CONFIG_FILE = "repeat.yaml"
RUN_DIR = "repeat"
ABOUT_THE_SITE = ("stage_dir", "interface", "mnist_mirror", "cifar10_mirror", "offline", "track", "run_dir")
# Left out of a file, these would be chosen anew: by pretrained weights, or by another setting.
ALWAYS_WRITTEN = ("image_size", "lr", "global_batch_size", "epochs", "seed")
FACTS = {
    "device": "Device",
    "world_size": "Ranks",
    "threads": "Threads",
    "micro_batch_size": "Micro-batch size",
    "data_content": "Checksum of the data",
    "commit": "Commit of your code",
    "hvdtrain_commit": "Commit of hvdtrain",
}


class Repeating(NamedTuple):
    commands: list[str]
    config_file: str
    config: list[str]  # lines of YAML
    defaults: list[str]  # the other settings, likewise
    caveats: list[str]
    environment: dict[str, str]


def describe(found: Evaluation, runs: list[Recorded]) -> Repeating:
    if not runs:
        data_flag = "--test-dir" if found.facts["val_split"] == TEST else "--data-dir"
        command = _evaluate(model_name(found), data_flag, anonymous_name(found.facts["dataset"]))
        return Repeating([command], "", [], [], [], {"Scored with": _listed(provenance.versions())})
    run = runs[0]
    left_out = (*ABOUT_THE_SITE, *["fold"] * is_pooled(found))
    settings = {name: anonymous_value(value) for name, value in run.settings.items() if name not in left_out}
    defaults = Config().as_dict()
    chosen = {name: value for name, value in settings.items() if name in ALWAYS_WRITTEN or value != defaults.get(name)}
    others = {name: value for name, value in settings.items() if name not in chosen}
    return Repeating(
        _commands(found, run), CONFIG_FILE, _yaml(chosen), _yaml(others), _caveats(run), _environment(run.provenance)
    )


def _commands(found: Evaluation, run: Recorded) -> list[str]:
    ranks = run.provenance.get("world_size") or 1
    start = ["launch", "-np", ranks, "train"] if ranks > 1 else ["train"]
    train = ["hvdtrain", *start, "--config", CONFIG_FILE]
    # Only the user may name code to import, so `evaluate` does not take these from the run.
    own_code = [name for name in ("model", "metric") if ":" in (run.settings[name] or "")]
    flags = [word for name in own_code for word in (f"--{name}", anonymous_value(run.settings[name]))]
    if is_pooled(found):
        trainings = [
            shell_line([*train, "--fold", fold, "--run-dir", f"{RUN_DIR}/{folds.PREFIX}{fold}"])
            for fold in range(1, found.facts["folds"] + 1)
        ]
        return [*trainings, _evaluate(RUN_DIR, *flags)]
    file = Path(found.facts["model"])
    weights = Path(RUN_DIR, "checkpoints" if file.parent.name == "checkpoints" else "", anonymous_name(file.name))
    split = ["--split", TEST] if found.facts["val_split"] == TEST else []
    return [shell_line([*train, "--run-dir", RUN_DIR]), _evaluate(str(weights), *flags, *split)]


def _evaluate(*arguments: str) -> str:
    return shell_line(["hvdtrain", "evaluate", *arguments, "--report", "report.html"])


def _yaml(settings: dict[str, Any]) -> list[str]:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).splitlines()


def _caveats(run: Recorded) -> list[str]:
    applies = {
        "The model was given as an object in Python, so a config file cannot name it.": (
            run.settings["model"] == GIVEN_IN_PYTHON
        ),
        "Your own code changed during the run, and these settings do not repeat that.": (
            run.summary.get("code_changed_at")
        ),
        "The micro-batch size changed during the run, and these settings do not repeat that.": (
            run.summary.get("micro_batch_size_changed_at")
        ),
        "The run was not --deterministic, so other hardware or another number of ranks gives different weights.": (
            not run.settings["deterministic"]
        ),
    }
    return [text for text, is_so in applies.items() if is_so]


def _environment(recorded: dict[str, Any]) -> dict[str, str]:
    rows = {words: anonymous_name(str(recorded[name])) for name, words in FACTS.items() if recorded.get(name)}
    return rows | {"Trained with": _listed(recorded.get("versions", {})) or "versions that the run did not record"}


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
