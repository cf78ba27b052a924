"""Names from users' files stay text: on the terminal, in logs, and in commands that are printed."""

import io
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hvdtrain.runtime.console import Console
from hvdtrain.runtime.supervision.stopping import say_error
from hvdtrain.runtime.text import join_lines, printable, shell_line

NAME = "a\x1b[2J\x9b\r\u2028\u202e\udce9\nforged"
ESCAPED = r"a\x1b[2J\x9b\r\u2028\u202e\udce9\nforged"
SMALL = ["--model", "mlp", "--image-size", 8, "--global-batch-size", 8, "--batch-size", 8, "--epochs", 1]


@pytest.mark.parametrize("width", [None, 80])
def test_only_our_own_line_breaks_begin_a_line_of_the_log(width):
    screen = io.StringIO()
    console = Console(speaks=True, width=width, stream=screen)
    console.log_to(Path("log"))
    console.say(f"one {NAME}")
    console.say(join_lines([f"two {NAME}", join_lines(["three café 猫", "four"])]))
    console.record(f"five {NAME}")
    said = [f"one {ESCAPED}", f"two {ESCAPED}", "three café 猫", "four"]
    assert [line.split("  ")[-1] for line in screen.getvalue().splitlines()] == said
    assert [line.split("  ")[-1] for line in Path("log").read_text().splitlines()] == [*said, f"five {ESCAPED}"]


def test_an_error_is_one_line_after_its_details(capsys):
    say_error(f"Cannot read {NAME}.", details="Traceback\n  in \x1b[2J")
    assert capsys.readouterr().err == f"Traceback\n  in \\x1b[2J\nhvdtrain: error: Cannot read {ESCAPED}.\n"


@given(st.lists(st.binary().filter(lambda name: b"\0" not in name).map(os.fsdecode), min_size=1))
@example(["my run (2)", "$(touch ran)", "it's\n\\1", NAME, "\x011"])
def test_a_shell_reads_a_printed_command_back(names):
    line = printable(shell_line(["printf", r"%s\0", *names]))
    read_back = subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout
    assert read_back.split(b"\0")[:-1] == list(map(os.fsencode, names))


@pytest.mark.ci
def test_no_command_lets_a_name_act(hvdtrain, photos):
    shutil.copytree(photos, "data")
    for split in Path("data").iterdir():
        min(split.iterdir()).rename(split / "\x1b[2Jant")
    Path("data/train/\x1b[2Jant/a\nforged.png").write_text("not an image")
    picture = min(Path("data/val").glob("*/*"))
    picture = picture.rename(picture.with_name("b\nforged.jpg"))
    run = "my run (2)"
    training = ["train", *SMALL, "--data-dir", "data", "--max-skipped-share", 0.5, "--run-dir", run]
    outputs = {
        "inspect": hvdtrain("inspect", "data"),
        "train": hvdtrain(*training),
        "doctor": hvdtrain("doctor", "--data-dir", "data", "--check-data", "--max-skipped-share", 0.5),
        "evaluate": hvdtrain("evaluate", run),
        "predict": hvdtrain("predict", run, picture),
        "pack": hvdtrain("pack", "data", "my pack $(date)", "--max-skipped-share", 0.5),
        "error": hvdtrain("status", "\x1b[2J\nforged", code=2),
    }
    texts = {name: output.out + output.err for name, output in outputs.items()}
    texts["log"] = Path(run, "logs/train.log").read_text()
    for name, text in texts.items():
        assert r"\x1b[2J" in text and "\x1b" not in text and not re.search(r"(?m)^[\d :-]*forged", text), name
        assert r"\n" not in text.replace(r"\nforged", ""), name
    assert shlex.split(texts["pack"].rpartition("--data-dir")[2]) == [str(Path("my pack $(date)").absolute())]
    refused = hvdtrain(*training, "--seed", 1, code=2).err
    assert shlex.split(refused.rpartition("--pretrained")[2]) == [str(Path(run).absolute())]
