"""Nothing that we write shows a token or a password."""

import os
from pathlib import Path

import pytest

from hvdtrain import UserError, load_config, train
from hvdtrain.config.flags import read_flags
from hvdtrain.config.loading import refuse_credentials

SECRET = "made-up"


def files_with_secret(folder):
    return [str(path) for path in Path(folder).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("part", "option"),
    [
        ("model", f"token={SECRET}"),
        ("model", f"use_auth_token={SECRET}"),
        ("loss", f"HF_TOKEN={SECRET}"),
        ("loss", f"teacher=https://name:{SECRET}@127.0.0.1/weights.pt"),
        ("loss", f"teachers=['https://127.0.0.1/a.pt?sig={SECRET}']"),
        ("optimizer", f"apiKey={SECRET}"),
        ("optimizer", f"client_secret={SECRET}"),
        ("transform", f"password={SECRET}"),
        ("transform", f"size=1,token={SECRET}"),
    ],
)
def test_an_option_with_a_secret_is_refused_and_never_shown(part, option):
    config = load_config(**{f"{part}_options": option})
    with pytest.raises(UserError, match=f"--{part}-options .* environment variable") as refusal:
        refuse_credentials(config)
    assert SECRET not in f"{refusal.value} {config} {config.as_dict()}"


def test_ordinary_options_are_kept():
    options = {"class_token": True, "num_tokens": 4, "global_pool": "token", "pad_token": "[PAD]", "key": "logits"}
    options |= {"token": True, "extra_token": 1, "tokenizer": "bpe", "teacher": "https://127.0.0.1/a@2.pt?v=1"}
    config = load_config(model_options=options)
    refuse_credentials(config)
    assert config.as_dict()["model_options"] == options


@pytest.mark.parametrize("typed", [f"token='{SECRET}", f'{{"token": "{SECRET}"}}'])
def test_a_mistyped_option_is_not_quoted(typed):
    with pytest.raises(UserError) as refusal:
        read_flags(["--model-options", typed])
    assert SECRET not in str(refusal.value)


def test_errors_and_the_launcher_s_line_hide_what_was_typed(hvdtrain):
    url = f"https://name:{SECRET}@127.0.0.1/"
    assert SECRET not in hvdtrain("inspect", url, code=2).err
    assert SECRET not in hvdtrain("launch", "--dry-run", "-np", 1, "--config", "mnist", "--mnist-mirror", url).out


def test_a_new_run_stores_no_secret(digits):
    os.environ["HVDTRAIN_MNIST_MIRROR"] = f"http://name:{SECRET}@127.0.0.1/"
    small = {"data_dir": digits, "model": "tests.support.models:tiny", "batch_size": 64, "max_steps": 1, "threads": 1}
    with pytest.raises(UserError, match="looks like a token"):
        train(load_config("mnist.yaml", **small, model_options={"token": SECRET}, run_dir="run"))
    assert not Path("run").exists()
    train(load_config("mnist.yaml", **small, run_dir="run"))
    assert not files_with_secret("run")
