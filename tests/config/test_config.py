"""Settings as people type them."""

import re
from pathlib import Path

import pytest

from hvdtrain import Config, UserError, load_config
from hvdtrain.config.flags import settings_help
from hvdtrain.config.loading import MAX_CONFIG_BYTES, shipped_configs
from hvdtrain.config.schema import SETTINGS
from hvdtrain.migrations.settings import read_presets
from hvdtrain.runs.settings import write_config, write_presets
from hvdtrain.runtime.folder.run_folder import RunFolder
from tests.support.flags import config_from_flags

CLEAN = "lr: 0.0001\nbatch_size: 32\nflip: false\nlr_milestones: [1, 2]\nmodel: mlp\n"


def flags(line):
    return config_from_flags(line.split())[0]


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.0001", "1e-4").encode(),
        CLEAN.replace("batch_size", "batch-size").replace("false", "No").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "  # note\r").encode(),
        CLEAN.encode("utf-16"),
        f"{CLEAN}val_batch_size: &size null\nmax_steps: *size\n".encode(),
        f"# caf\xe9\n{CLEAN}".encode("cp1252"),
        ("---\n" + CLEAN.replace("32", "'032'").replace(" [1, 2]", "\n  - 1\n  - 2") + "max_steps:\n").encode(),
    ],
)
def test_yaml_as_people_type_it(typed, monkeypatch):
    monkeypatch.delenv("HVDTRAIN_OFFLINE")
    Path("typed.yaml").write_bytes(typed)
    assert load_config("typed.yaml") == Config(lr=1e-4, batch_size=32, flip=False, lr_milestones=(1, 2), model="mlp")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs: 1\nbatchsize: 3", "line 2: batchsize is not a setting. Did you mean batch_size?"),
        ("precision: fp61", "Did you mean fp16?"),
        ("lr: 0,1", "decimals with a point"),
        ("rand_augment: rand-m7-mstd.5", "must be a policy such as"),
        ("lr: nan", "must be a number"),
        ("epochs: 2.5", "must be a whole number"),
        ("epochs: 0", "must be at least 1"),
        ("memory_limit: 2", "a size with a unit"),
        ("lr: 1\nlr: 2", "set twice"),
        ("optimizer:\n  lr: 1", "not nested"),
        ("lr:0.1", "a space after the colon"),
        ("seed: 1\nlr:\t0.1", "line 2: found character '\\t'"),
        ("seed: 1\nlr:\xa00.1\nepochs: 2", "line 2"),
        ("schedule: \u201ccosine\u201d", "Did you mean cosine?"),
        ("format_version: 2", "a newer hvdtrain"),
        ("", "holds no settings"),
        ("l\0r\0:\0", "not YAML"),
        ("lr: [1\nseed: 2", "line 1"),
        ("lr: " + "[" * 5000, "not YAML"),
        ("? [&a [x, x], *a]\n: 1", "not nested"),
        ("mean: &a [*a]\nstd: *a", "not YAML"),
        (f"mean: &a [{'1,' * 2000}]\n" + "std: *a\n" * 9, "line 4: aliases repeat over 10,000 characters"),
        ("#" * 300_000, "over the limit of 256 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_file_is_named(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("bad.yaml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--epoch 3", "Did you mean --epochs?"),
        ("--no-pin-memroy", "Did you mean --no-pin-memory?"),
        ("--batch-size atuo", "Did you mean auto?"),
        ("--data-dir=", "needs a value"),
        ("--config mnsit.yaml", "Did you mean mnist.yaml?"),
        ("resnet50.yaml", "Write --config resnet50.yaml"),
        ("--base-lr 0.0125", "--lr 0.0125 --reference-batch-size"),
        ("--batches-per-allreduce 4", "--global-batch-size G, where G = 4 x"),
        ("--log-dir logs", "--run-dir logs"),
        ("--checkpoint-format x", "--run-dir"),
        ("--gradient-predivide-factor 2", "Leave it out"),
        *((f"--{name} 2", "horovodrun -np") for name in ("num-proc", "hosts", "communication")),
        ("--use-adasum", "could not be dropped"),
        ("--sync adasum", "resnet50-lars.yaml"),
        ("--sync-bn", "hang the others"),
        ("--elastic", "any number of ranks"),
    ],
)
def test_a_mistake_in_a_flag_is_named(line, message):
    with pytest.raises(UserError, match=re.escape(message)):
        flags(f"--config mnist.yaml {line}")


def test_flags_win_in_any_spelling():
    config = flags("--lr=1e-2 --config mnist --batch_size 8 --no-pin-memory --offline --flip true --local_rank=1")
    assert (config.lr, config.batch_size, config.pin_memory, config.flip, config.model) == (
        0.01,
        8,
        False,
        True,
        "mnist_cnn",
    )
    assert [flags(f"--model mlp --memory-limit {size}").memory_limit for size in ("2GiB", "2G", "2GB")] == [
        2**31,
        2**31,
        2e9,
    ]


def test_the_renames_of_horovod_s_examples_work():
    config = flags(
        "--config resnet50.yaml --wd 5e-5 --warmup-epochs 2 --epochs 10 --test-batch-size 7 --no-cuda "
        "--log-interval 3 --use-mixed-precision --fp16-allreduce --momentum 0.5"
    )
    assert (config.weight_decay, config.warmup_epochs, config.val_batch_size) == (5e-5, 2, 7)
    assert (config.device, config.log_steps, config.precision) == ("cpu", 3, "fp16")


def test_the_schedule_follows_epochs_and_the_crop_follows_the_image_size():
    goyal = load_config("resnet50-goyal.yaml", epochs=9)
    assert (goyal.warmup_epochs, goyal.lr_milestones) == (0.5, (3, 6, 8))
    assert load_config("resnet50-v2.yaml", image_size=88).val_side == (112, 116)


@pytest.mark.parametrize("path", shipped_configs(), ids=lambda path: path.name)
def test_the_resolved_config_of_a_run_loads_as_the_same(path):
    config = load_config(path, epochs=7, data_dir="my data", memory_limit="1GiB")
    write_config(RunFolder(Path()), config)
    assert load_config("config.yaml") == config
    assert f"--config {path.name}" in path.read_text().splitlines()[0]


def test_help_lists_every_setting():
    """Each has an entry of its own, with its own text. A mention in another entry does not count."""
    _, *pieces = re.split(r"(?m)^  --(?:\[no-])?([\w-]+)", settings_help())
    entries = dict(zip(pieces[::2], pieces[1::2], strict=True))
    assert list(entries) == ["config", *(name.replace("_", "-") for name in SETTINGS)]
    for name, setting in SETTINGS.items():
        text = "".join(setting.metadata["help"].split())
        entry = "".join(entries[name.replace("_", "-")].split())
        assert text and text in entry, name


def test_several_configs_merge_in_order():
    Path("site.yaml").write_text("train_dir: /old\nval_dir: /old-val\nthreads: 3\nepochs: 7\n")
    Path("mine.yaml").write_text("data_dir: /new\nglobal_batch_size: 512\nseed: 1\n")
    config = flags("--config site.yaml --config resnet50.yaml --config mine.yaml --seed 2")
    assert config == load_config("resnet50.yaml", threads=3, data_dir="/new", global_batch_size=512, seed=2)


@pytest.mark.parametrize("second", ["resnet50-v2.yaml", "mine.yaml", "copies/resnet50.yaml"])
def test_two_whole_recipes_are_refused(second):
    write(mine="extends: mnist\n", copies_resnet50="lr: 1\n")
    with pytest.raises(UserError, match="two whole recipes"):
        flags(f"--config resnet50.yaml --config {second}")


def test_a_run_s_config_is_read_however_long_its_options_are():
    config = load_config("mnist", loss_options={"class_weights": [1 / number for number in range(2, 15_000)]})
    write_config(RunFolder(Path()), config)
    assert Path("config.yaml").stat().st_size > MAX_CONFIG_BYTES
    assert load_config("config.yaml") == config


def test_a_run_replays_its_configs_as_the_release_that_began_it_read_them():
    Path("mine.yaml").write_text("seed: 1\n")
    config, run = flags("--config mnist.yaml --config mine.yaml"), RunFolder(Path())
    assert read_presets(run).replay(config)["model"] is None
    write_presets(run, config, config)
    Path("presets.json").write_text(Path("presets.json").read_text().replace("mnist_cnn", "mlp"))
    replayed = read_presets(run).replay(config)
    assert (replayed["model"], replayed["seed"]) == ("mlp", 1)


def test_naming_the_data_ends_a_file_s_synthetic_run():
    Path("noise.yaml").write_text("synthetic: true\n")
    assert [flags(f"--config noise.yaml {more}").synthetic for more in ("", "--val-dir v")] == [True, False]


def test_a_dollar_sign_in_a_flag_stays_one(monkeypatch):
    monkeypatch.setenv("PLACE", "far")
    Path("site.yaml").write_text("val_dir: /$PLACE/$$PLACE\n")
    config = flags("--config mnist --config site.yaml --run-dir /a$PLACE --val-labels /$$/${PLACE} --stage-dir /$PLACE")
    paths = (config.val_dir, config.run_dir, config.val_labels, config.stage_dir)
    assert list(map(str, paths)) == ["/far/$PLACE", "/a$PLACE", "/$$/${PLACE}", "/far"]
    write_config(RunFolder(Path()), config)
    assert load_config("config.yaml", run_dir=config.run_dir) == config


def test_options_are_typed_alike_in_a_file_and_a_flag_and_survive_a_run_s_config():
    Path("mine.yaml").write_text(
        "loss_options:\n  a: 1e-4\n  b: [0.9, 2]\n  c: '7'\n  d: None\n  e: true\n  f: x=y, z\n"
    )
    typed = ["a=1e-4", "b=0.9,2", "--loss-options", "c='7'", "d=None", "--loss-options=e=true", "f=x=y, z"]
    config = config_from_flags(["--loss-options", *typed, "--config", "mnist"])[0]
    expected = {"a": 0.0001, "b": [0.9, 2], "c": "7", "d": None, "e": True, "f": "x=y, z"}
    assert repr(config.loss_options) == repr(load_config("mine.yaml").loss_options) == repr(expected)
    write_config(RunFolder(Path()), config)
    assert {load_config("config.yaml")} == {config}


def test_options_add_up_until_another_part_is_named():
    Path("mine.yaml").write_text("optimizer: RMSprop\noptimizer_options: {alpha: 0.9, eps: 1}\n")
    start = "--config mnist --config mine.yaml --optimizer-options eps=2"
    assert flags(f"{start} --optimizer rmsprop").optimizer_options == {"alpha": 0.9, "eps": 2}
    assert flags(f"{start} --optimizer my.Module:make").optimizer_options == {"eps": 2}
    Path("unnamed.yaml").write_text("loss_options: {gamma: 3}\n")
    assert flags("--config unnamed.yaml --loss my:focal").loss_options == {"gamma": 3}


@pytest.mark.parametrize("options", ["gamma", {"a b": 1}, {"a": [[1]]}, {"a": float("nan")}, {"a": object()}, "a=[1"])
def test_options_that_a_run_could_not_store_are_refused(options):
    with pytest.raises(UserError, match=r"^loss_options "):
        load_config(loss_options=options)


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("_", "/") + ".yaml")
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def test_a_file_extends_a_recipe_or_a_file_beside_it():
    write(base="seed: 9\n", lab_base="extends: resnet50.yaml\nseed: 1\nmixup: 0.1\n")
    write(lab_mine="mixup: 0.3\nextends: base.yaml\nglobal_batch_size: 512\n")
    assert load_config("lab/mine.yaml") == load_config("resnet50", seed=1, mixup=0.3, global_batch_size=512)


def test_a_base_is_applied_once():
    write(a="extends: resnet50\nmomentum: 0.5\n", b="extends: resnet50\nseed: 2\n", mnist="extends: mnist\nseed: 3\n")
    assert flags("--config a.yaml --config b.yaml") == load_config("resnet50", momentum=0.5, seed=2)
    assert flags("--config mnist.yaml") == load_config("mnist", seed=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: other.yaml", r"other.yaml extends \S+mine.yaml, which is a circle"),
        ("extends: mine.yaml", "which is a circle"),
        ("extends: resnet5", "no config resnet5 for mine.yaml to extend. Did you mean resnet50.yaml"),
        ("extends: far/base.yaml", "mine.yaml: its base far/base.yaml does not exist"),
        ("extends: [mnist, resnet50]", "line 1: a file extends one"),
        ("extends: mnist\nextends: resnet50", "line 2: a file extends one"),
        ("extends:", "line 1: a file extends one"),
        ("extend: mnist", "Did you mean extends"),
    ],
)
def test_a_mistake_in_extends_is_named(text, message):
    write(mine=text, other="extends: ./mine.yaml")
    with pytest.raises(UserError, match=message):
        load_config("mine.yaml")


def test_a_chain_of_files_has_a_limit():
    write(**{str(number): f"extends: {number + 1}.yaml" for number in range(60)}, **{"60": "seed: 1"})
    assert load_config("20.yaml").seed == 1
    with pytest.raises(UserError, match="a chain of over 50 files"):
        load_config("0.yaml")


def test_a_run_keeps_the_recipe_that_its_file_extends():
    write(mine="extends: mnist\nseed: 1\n")
    config, run = load_config("mine.yaml"), RunFolder(Path())
    write_presets(run, config, config)
    Path("presets.json").write_text(Path("presets.json").read_text().replace("mnist_cnn", "mlp"))
    replayed = read_presets(run).replay(config)
    assert (replayed["model"], replayed["seed"]) == ("mlp", 1)


@pytest.mark.parametrize("path", shipped_configs(), ids=lambda path: path.name)
def test_a_shipped_recipe_extends_nothing(path):
    """A run stores each recipe under its name, which would not hold a base that a later release gave it."""
    assert len(load_config(path).origin.layers) == 1
