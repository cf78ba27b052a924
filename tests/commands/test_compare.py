import csv
import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from hvdtrain import load_config, train
from hvdtrain.commands import compare
from hvdtrain.config.flags import read_flags
from hvdtrain.errors import UserError
from hvdtrain.runs import evaluations
from hvdtrain.runtime.folder.run_folder import RunFolder
from tests.support import models
from tests.support.jobs import PROJECT, summary
from tests.support.release import RELEASE


def make_run(name, top1s, facts=None, **settings):
    """A finished run of the release, with other settings and metrics."""
    folder = shutil.copytree(RELEASE / "project/runs/packed", Path("runs", name))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump(config | settings))
    last = {"step": 3 * len(top1s), "val_top1": top1s[-1]}
    (folder / "summary.json").write_text(json.dumps(summary(folder) | last | (facts or {})))
    lines = [{"step": 3 * at, "epoch": at, "val_top1": top1, "val_loss": 1 / at} for at, top1 in enumerate(top1s, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def compared(capsys):
    def call(*arguments):
        assert compare.main(list(map(str, arguments)), None) == 0
        return capsys.readouterr()

    return call


def rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_only_what_differs_is_shown_beside_the_best_and_the_last(compared):
    make_run("a", [50, 70, 60], {"elapsed_seconds": 3725}, lr=0.1, checkpoint_minutes=1)
    make_run("b", [90, 40, 30], {"best_step": 9, "status": "stopped"}, lr=0.25)
    assert [line.split() for line in compared("runs/a", "runs/b").out.splitlines()] == [
        "run lr status epoch best_epoch best_top1 loss_at_best last_top1 last_loss time".split(),  # noqa: SIM905
        ["a", "0.1", "finished", "3", "2", "70.00", "0.5000", "60.00", "0.3333", "1:02:05"],
        ["b", "0.25", "stopped", "3", "3", "30.00", "0.3333", "30.00", "0.3333", "-"],
    ]


def test_the_runs_of_a_folder_come_in_the_order_of_their_numbers_and_keep_their_names(compared):
    names = ["007", "10", "try2", "try10"]
    for number, name in enumerate(names, 1):
        make_run(name, [50], lr=number)
    assert [line.split()[0] for line in compared("runs").out.splitlines()[1:]] == names


def test_finished_runs_that_differ_only_in_seed_get_a_mean_and_a_spread(compared):
    for seed, top1 in enumerate([61, 64, 70]):
        make_run(f"seed{seed}", [top1], seed=seed, num_workers=seed)
    make_run("seed2-again", [70], seed=2)
    make_run("unfinished", [10], {"status": "stopped"}, seed=3)
    make_run("other-rate", [20], seed=4, lr=7)
    make_run("other-data", [30], {"fingerprint": "other"}, seed=5)
    printed = compared("runs", "--csv", "table.csv")
    mean, deviation = rows(Path("table.csv").read_text())[7:]
    assert (mean["run"], mean["status"], float(mean["best_top1"])) == ("seed0, seed1, seed2", "mean", 65)
    assert float(deviation["best_top1"]) == pytest.approx(np.std([61, 64, 70], ddof=1))
    assert "65.00 ± 4.58" in printed.out and "did not all have the same data" in printed.err


@pytest.mark.parametrize(
    ("facts", "settings", "words"),
    [
        ({"data_content": "other"}, {}, "did not all have the same data"),
        ({"data_content": None}, {}, "differ in their data, or in its path"),
        ({}, {"val_epochs": 2}, "val_epochs"),
        ({"micro_batch_size": 2}, {}, "differ in their micro-batches"),
        ({"micro_batch_size_changed_at": [2]}, {}, "differ in their micro-batches"),
        ({"world_size": 7}, {}, "under gossip in their number of ranks"),
        ({"best_step": 1}, {}, "metrics.jsonl is damaged"),
    ],
)
def test_an_unlike_run_is_left_out_of_the_mean(facts, settings, words, compared):
    for seed in range(2):
        make_run(f"seed{seed}", [60], {"data_content": "same"}, seed=seed, sync="gossip", data_dir=f"/copy{seed}")
    make_run("unlike", [0], {"data_content": "same"} | facts, seed=2, sync="gossip", **settings)
    printed = compared("runs", "--csv")
    assert [row["run"] for row in rows(printed.out) if row["status"] == "mean"] == ["seed0, seed1"]
    assert words in printed.out + printed.err


def test_without_a_digest_only_the_same_place_is_the_same_data(compared):
    for seed, place in enumerate(["/clean", "/clean", "/noisy"]):
        make_run(f"seed{seed}", [60], seed=seed, data_dir=place)
    assert [row["run"] for row in rows(compared("runs", "--csv").out) if row["status"] == "mean"] == ["seed0, seed1"]


def test_a_repeat_from_a_run_s_own_config_is_the_same_experiment(compared):
    make_run("a", [60], reference_batch_size=None, global_batch_size=8)
    make_run("b", [60], reference_batch_size=8, global_batch_size=8, seed=1)
    table = rows(compared("runs", "--csv").out)
    assert table[2]["status"] == "mean" and "reference_batch_size" not in table[0]


def test_runs_whose_own_code_differs_get_no_mean(compared):
    for seed, version in enumerate(["1111", "1111", "2222"]):
        code = make_run(f"seed{seed}", [seed], seed=seed, loss="custom") / "code"
        code.mkdir()
        (code / f"loss-{version}.py").touch()
    printed = compared("runs", "--csv")
    assert [row["run"] for row in rows(printed.out) if row["status"] == "mean"] == ["seed0, seed1"]
    assert "seed0 and seed2 differ in their own Python code" in printed.err


def test_a_model_given_in_python_does_not_pass_for_the_recipe_s(compared, digits):
    config = {"data_dir": digits, "model": "mlp", "max_steps": 1, "batch_size": 64}
    train(load_config("mnist.yaml", **config, run_dir="runs/named"))
    train(load_config("mnist.yaml", **config, run_dir="runs/own"), model=models.tiny)
    compared("runs", "--csv", "table.csv")
    assert [row.get("model") for row in rows(Path("table.csv").read_text())] == ["mlp", "custom"]


def test_options_are_shown_as_their_flag_takes_them(compared):
    options = {"betas": [0.9, 0.99], "amsgrad": True, "foreach": None}
    make_run("a", [1], optimizer_options=options)
    make_run("b", [1])
    typed = rows(compared("runs", "--csv").out)[0]["optimizer_options"].split()
    assert read_flags(["--optimizer-options", *typed])[1] == {"optimizer_options": options}
    assert compared("runs").out.splitlines()[2].split()[:3] == ["b", "-", "finished"]


def test_the_releases_runs_compare_as_they_are(compared):
    folders = [*sorted((RELEASE / "project/runs").iterdir()), PROJECT / "tests/fixtures/format-1/run"]
    table = rows(compared(*folders, "--plot", "curves.png", "--csv").out)
    assert [float(row["last_top1"]) for row in table] == [summary(folder)["val_top1"] for folder in folders]
    assert [row["status"] for row in table] == [summary(folder)["status"] for folder in folders]
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_damaged_or_foreign_run_is_named_and_skipped(compared):
    damage = {
        "summary.json": ['{"status": "fini', '{"accuracy": 1}', '{"status": ["x"]}'],
        "config.yaml": ["trainer:\n  gpus: 4\n", "\0\0\0", "lr: fast\n", "lr: 0.1\n"],
        "metrics.jsonl": ["\0\0\0\n", "[1]\n", "", '{"step": 2, "val_top1": 1}\n', '{"step": 3, "val_top1": 2}\n'],
        "logs/attempt-0001/lease.json": ['{"renewed": "never"}'],
    }
    bad = [Path("runs/empty"), Path("runs/absent"), Path("runs/notes.txt")]
    for file, contents in damage.items():
        for content in contents:
            bad.append(make_run(f"bad{len(bad)}", [1]))
            (bad[-1] / file).write_text(content)
    bad[0].mkdir()
    bad[2].touch()
    with (make_run("good", [50]) / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "val_to')  # still being written
    printed = compared(*bad, "runs/good", "--csv")
    assert [row["run"] for row in rows(printed.out)] == ["good"]
    assert [line.partition(": ")[0] for line in printed.err.splitlines()] == [
        f"Skipped {folder.absolute()}" for folder in bad
    ]
    with pytest.raises(UserError, match="no run to compare"):
        compared(*bad)


def test_names_stay_text_in_the_table_the_csv_and_the_plot(compared):
    names = ["=1+1", "$\\frac$", "_<b>&", 'a,"b"\n\x1b[2J', "caf\udce9 猫"]
    for number, name in enumerate(names):
        make_run(name, [number], label_column=f"@{number}", lr=number)
    printed = compared(*(Path("runs", name) for name in names), "--csv", "table.csv", "--plot", "curves.svg")
    assert len(printed.out.splitlines()) == 6 and "\x1b" not in printed.out
    table = rows(Path("table.csv").read_bytes().decode())
    assert [row["run"] for row in table] == ["'=1+1", *names[1:4], "caf\\udce9 猫"]
    assert table[0]["label_column"] == "'@0"
    texts = [element.text for element in ElementTree.parse("curves.svg").iterfind(".//{*}text")]
    assert all(any(text.startswith(f"{name}:") for text in texts) for name in names[:3])


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--plot", "a.gif"], "must end in"), (["--csv", "runs/a"], "is a folder"), (["--csv", "no/a"], "Cannot write")],
)
def test_a_bad_output_is_refused(flags, words, compared):
    with pytest.raises(UserError, match=words):
        compared(make_run("a", [1]), *flags)


def test_results_on_different_test_images_get_no_mean_and_no_table(compared):
    def keep_test_result(name, top1, images):
        facts = {"val_split": "test", "step": 3, "val_samples": 6, "val_top1": top1, "val_content": images}
        evaluations.keep(RunFolder(Path("runs", name)), facts)

    def mean():
        (row,) = (row for row in rows(compared("runs", "--csv").out) if row["status"] == "mean")
        return row["last_top1"], row["test_top1"]

    for seed, name in enumerate("ab"):
        (make_run(name, [50], seed=seed) / "evaluations").mkdir()
    keep_test_result("a", 40, "these")
    keep_test_result("b", 80, "these")
    assert mean() == ("50.0", "60.0")
    keep_test_result("b", 80, "others")
    assert mean() == ("50.0", "")
    with pytest.raises(UserError, match="tested on different images"):
        compared("runs", "--table", "table.md")
    assert not Path("table.md").exists()
