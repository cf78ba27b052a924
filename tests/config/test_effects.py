"""Every setting takes effect, or is refused. A new one fails here until it has an entry."""

import ast
import dataclasses
import hashlib
import json
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
import yaml

from hvdtrain import Config, UserError, load_config, train
from hvdtrain.commands import export
from hvdtrain.commands.evaluate import settings_for
from hvdtrain.config import needs
from hvdtrain.config.idle import Choices
from hvdtrain.config.loading import RUN_CONFIG_HEADING, flag, shipped_configs
from hvdtrain.config.schema import DEFAULTS, SETTINGS
from hvdtrain.data import loader_setup
from tests.support import samples, spy
from tests.support.flags import config_from_flags
from tests.support.jobs import PROJECT, metrics, train_many
from tests.support.using import evaluation

# Three epochs of two steps. A path is one in the `inputs` folder, and `tensors` stands for a data set from Python.
SMALL = {"model": "tests.support.spy:network", "data_dir": "photos", "image_size": 8, "threads": 1}
SMALL |= {"epochs": 3, "global_batch_size": 8, "batch_size": 8}
TABLE = {"data_dir": "table", "path_column": "file", "label_column": "kind", "split_column": "first"}
FLAT = {"data_dir": None, "train_dir": "photos/train", "val_dir": "flat", "val_labels": "labels.csv"}
GROWING = {"image_size": 12, "start_image_size": 6, "resize_epochs": [0, 2]}
STEPS = {"schedule": "step", "lr_milestones": [1]}
STATISTICS = {"mean": [0.5], "std": [0.5]}
EMA = {"ema_half_life": 2}
DECAY = {"weight_decay": 0.1}
METRIC = "tests.support.own_parts_for_tasks:mean_logit"
JITTER = {"transform": "color_jitter", "transform_options": {"brightness": 0.5}}

# For each setting, a value that changes a run, and the settings beside which it does.
EFFECTS = {
    "data_dir": ("others", {}),
    "train_dir": ("others/train", {"data_dir": None, "train_dir": "photos/train"}),
    "val_dir": ("others/val", {}),
    "val_labels": ("shifted.csv", FLAT),
    "path_column": ("other_file", TABLE),
    "label_column": ("other_kind", TABLE),
    "split_column": ("second", TABLE),
    "split_values": ("0+1+2,3", TABLE | {"split_column": "fold", "split_values": "1+2+3,0"}),
    "group_column": ("site", TABLE | {"split_column": "none", "val_holdout": 6, "group_column": "none"}),
    "image_root": ("other_images", TABLE | {"image_root": "table"}),
    "task": ("multilabel", {}),
    "extra_columns": ("weight", TABLE | {"loss": "tests.support.spy:by_columns", "lr": 0.001}),
    "val_holdout": (3, {}),
    "folds": (3, {"folds": 2, "fold": 1}),
    "fold": (2, {"folds": 2, "fold": 1}),
    "split_seed": (1, {"val_holdout": 6}),
    "resize_mode": ("squash", {"random_crop": False}),
    "metric": (METRIC, {}),
    "metric_options": ({"power": 2}, {"metric": METRIC}),
    "dataset": ("cifar10", {"synthetic": True, "max_steps": 1}),
    "synthetic": (True, {"max_steps": 1}),
    "model": ("mlp", {}),
    "model_options": ({"slope": 0.5}, {}),
    "pretrained": ("earlier", {}),
    "freeze_backbone": (True, {"pretrained": "earlier"}),
    "dropout": (0.5, {}),
    "drop_path": (0.5, {}),
    "blur_pool": ("convolutions", {}),
    "init": ("he_fan_in", {}),
    "head_std": (0.5, {}),
    "zero_gamma": (True, {}),
    "image_size": (12, {}),
    "val_image_size": (12, {}),
    "val_resize": (16, {}),
    "start_image_size": (8, GROWING),
    "resize_epochs": ([1, 3], GROWING),
    "resize_stride": (2, GROWING),
    "mean": ([0.1], STATISTICS),
    "std": ([0.1], STATISTICS),
    "interpolation": ("bicubic", {}),
    "random_crop": (False, {}),
    "crop_min_area": (0.9, {}),
    "flip": (False, {}),
    "alternate_flip": (True, {}),
    "shift": (2, {}),
    "trivial_augment": (True, {}),
    "rand_augment": ("rand-m9", {}),
    "transform": ("autoaugment", {}),
    "transform_options": ({"brightness": 0.1}, JITTER),
    "random_erasing": (0.9, {}),
    "repeats": (2, {}),
    "balanced_sampling": (True, {}),
    "mixup": (1, {}),
    "cutmix": (1, {}),
    "test_views": ("mirror", {}),
    "epochs": (2, {}),
    "schedule_epochs": (2, {}),
    "global_batch_size": (6, {}),
    "max_batch_size": (4, {}),
    "lr": (0.01, {}),
    "reference_batch_size": (16, {}),
    "scale_lr": (False, {"reference_batch_size": 16}),
    "schedule": ("linear", {}),
    "warmup_epochs": (1, {}),
    "warmup_from": (0.1, {"warmup_epochs": 1}),
    "lr_milestones": ([2], STEPS),
    "decay_fraction": (0.6, {"schedule": "wsd"}),
    "backbone_lr_scale": (0.5, {}),
    "layer_decay": (0.5, {}),
    "final_lr": (0.05, {}),
    "lr_by_epoch": (True, {}),
    "optimizer": ("adam", {}),
    "optimizer_options": ({"dampening": 0.5}, {}),
    "momentum": (0.5, {}),
    "nesterov": (True, {}),
    "weight_decay": (0.1, {}),
    "no_decay_on": ("norm_and_bias", DECAY),
    "only_torch_norms": (True, DECAY),
    "loss": ("bce", {}),
    "loss_options": ({"class_weights": [1, 2, 3]}, {}),
    "label_smoothing": (0.1, {}),
    "clip_grad_norm": (0.01, {}),
    "ema_decay": (0.9, {}),
    "ema_half_life": (2, {}),
    "ema_steps": (2, EMA),
    "ema_max_lag": (0.2, EMA),
    "best_by": ("max:val_loss", {"best_by": "min:val_loss"}),
    "patience": (1, {}),
    "seed": (1, {}),
    "precision": ("bf16", {}),
    "micro_batch_size": (4, {}),
    "batch_size": (4, {}),
    "val_batch_size": (2, {}),
    "recompute_activations": (True, {}),
    "threads": (2, {}),
    "channels_last": (False, {}),
    "max_steps": (1, {}),
    "val_epochs": (2, {}),
    "time_limit_minutes": (0, {}),
    "checkpoint_steps": (1, {}),
    "keep_checkpoints": (2, {"checkpoint_steps": 1}),
    "keep_every_epochs": (2, {}),
    "log_steps": (1, {}),
}
QUESTIONS = "data/formats/test_recognition.py::test_two_readings_or_none_are_a_question_that_a_flag_answers"
# These need several ranks, a GPU, a server, a fault, odd data or a terminal, so another test shows their effect.
SHOWN_ELSEWHERE = {
    "mnist_mirror": "config/test_effects.py::test_a_download_is_told_its_mirror_and_whether_it_is_offline",
    "cifar10_mirror": "config/test_effects.py::test_a_download_is_told_its_mirror_and_whether_it_is_offline",
    "offline": "config/test_effects.py::test_a_download_is_told_its_mirror_and_whether_it_is_offline",
    "drop_unlabelled": QUESTIONS,
    "allow_partial_data": QUESTIONS,
    "literal_labels": QUESTIONS,
    "empty_means_absent": "tasks/test_reading_targets.py::test_ticked_cells_are_a_question",
    "accept_changed_data": "data/test_changed_data.py::test_a_resume_refuses_swapped_classes_unless_told_to_go_on",
    "max_skipped_share": "evaluation/test_assumptions.py::test_a_figure_from_few_readable_images_says_so",
    "stage_dir": "training/test_survivor.py::test_a_purged_stage_is_made_again_and_meanwhile_read_around",
    "sync": "training/test_maths.py::test_gossip_matches_one_process_that_plays_every_rank",
    "gossip_period": "config/test_effects.py::test_the_period_changes_gossip",
    "fp16_allreduce": "training/test_maths.py::test_an_overflow_on_one_rank_skips_the_step_on_all",
    "device": "runtime/test_grants.py::test_granted_gpus_that_torch_cannot_use_are_an_error_with_its_reason",
    "memory_limit": "training/test_memory.py::test_the_probe_stays_under_the_limit_and_uses_most_of_it",
    "num_workers": "runtime/supervision/test_failures.py::test_a_dead_loader_worker",
    "pin_memory": "config/test_effects.py::test_batches_are_pinned_beside_a_gpu_unless_that_is_turned_off",
    "compile": "training/test_compile.py::test_two_ranks_train_as_they_do_in_eager_mode",
    "deterministic": "training/test_gpu.py::test_a_deterministic_run_resumes_bit_for_bit",
    "interface": "runtime/test_hosts.py::test_a_forced_wrong_interface_ends_with_the_diagnosis",
    "host_allreduce": "runtime/test_grants.py::test_sums_through_host_memory_must_be_asked_for",
    "require_infiniband": "runtime/test_hosts.py::test_the_cheap_checks_run_at_every_start",
    "run_dir": "test_release_interface.py::test_exit_codes_and_what_a_run_leaves",
    "from_run": "training/test_branching.py::test_one_trunk_serves_runs_of_several_lengths",
    "checkpoint_minutes": "training/test_resume.py::test_checkpoints_come_by_time",
    "track": "runs/test_tracking.py::test_a_resumed_run_stays_one_run_in_wandb",
    "progress": "config/test_effects.py::test_a_bar_can_be_had_in_a_file",
    "stall_timeout": "runtime/supervision/test_failures.py::test_a_rank_that_stalls",
    "start_timeout": "runtime/supervision/test_failures.py::test_a_rank_that_never_arrives",
    "profile": "commands/test_command_line.py::test_a_log_file_gets_plain_lines_and_the_run_folder_is_whole",
    "accept_changed_code": "training/test_changed_code.py::test_objects_from_python_are_compared_too",
    "dry_run": "training/test_resolve.py::test_a_dry_run_of_a_resume_says_so_and_writes_nothing",
}
# For each need, settings that leave it unmet.
UNMET = {
    needs.RANDOM_CROP: {"random_crop": False},
    needs.FLIP: {"flip": False},
    needs.RESIZING: {"start_image_size": None},
    needs.JITTER_AMOUNT: {},
    needs.AUTO_MICRO_BATCH: {"micro_batch_size": 8},
    needs.SCALED_LR: {"scale_lr": False},
    needs.WARMUP: {"warmup_epochs": 0},
    needs.STEP_SCHEDULE: {"schedule": "cosine"},
    needs.WSD_SCHEDULE: {"schedule": "cosine"},
    needs.EARLY_MILESTONE: {"epochs": 1},
    needs.SMOOTH_SCHEDULE: STEPS,
    needs.CHANGING_LR: {"schedule": "constant"},
    needs.MOMENTUM: {"momentum": 0},
    needs.EMA: {"ema_half_life": None},
    needs.GOSSIP: {},
    needs.SEVERAL_LABELS: {},
    needs.CLASSES: {"task": "regression", "label_column": "weight"},
    needs.LOSS_COLUMNS: {"loss": "cross_entropy"},
    needs.DRAWN_SPLIT: {"val_holdout": 0},
    needs.FILES: {"tensors": True},
    needs.IMAGES: {"tensors": True},
    needs.INITIAL_WEIGHTS: {"pretrained": "earlier"},
    needs.TRAINED_BACKBONE: {"pretrained": "earlier", "freeze_backbone": True},
    needs.WEIGHT_DECAY: {"weight_decay": 0},
    needs.OPTIMIZER_ARGUMENT: {"optimizer": "adagrad"},
    needs.LOSS_ARGUMENT: {"loss": "tests.support.spy:hinge"},
    needs.AVERAGING: {"epochs": 17, "val_epochs": 17},
}
# Where the entry in EFFECTS would meet the need, or ask for nothing.
IDLE = {
    ("transform", needs.JITTER_AMOUNT): ("color_jitter", {}),
    ("balanced_sampling", needs.CLASSES): (True, TABLE | {"lr": 0.001}),
    ("empty_means_absent", needs.FILES): (True, {}),
    ("empty_means_absent", needs.SEVERAL_LABELS): (True, {}),
    ("drop_unlabelled", needs.FILES): (True, {}),
    ("allow_partial_data", needs.FILES): (True, {}),
    ("literal_labels", needs.FILES): (True, {}),
    ("gossip_period", needs.GOSSIP): (3, {}),
    ("random_crop", needs.IMAGES): (True, {"random_crop": False}),
    ("flip", needs.IMAGES): (True, {"flip": False}),
    ("ema_decay", needs.AVERAGING): (0.1, {"ema_steps": 3}),
    ("ema_half_life", needs.AVERAGING): (0.001, {}),
    ("ema_steps", needs.AVERAGING): (1, {"ema_half_life": 0.001}),
}
NEEDS = [(name, need) for name, setting in SETTINGS.items() for need in setting.metadata["needs"]]
NEED_NAMES = {need: name for name, need in vars(needs).items() if isinstance(need, needs.Need)}
with_each_need = pytest.mark.parametrize(("name", "need"), NEEDS, ids=lambda each: NEED_NAMES.get(each, each))
PATHS = ("data_dir", "train_dir", "val_dir", "val_labels", "image_root", "pretrained")
TIMINGS = re.compile("second|share|memory")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    samples.write_folders(root / "photos", train=6, val=2)
    samples.write_folders(root / "others", train=7, val=3)
    for folder, first_seed in (("table", 0), ("other_images", 100), ("flat", 200)):
        pictures = {f"p{n}.jpg": samples.encoded(samples.photo(n, first_seed + n)) for n in range(24)}
        samples.write_files(root / folder, pictures)
    rows = ["file,other_file,kind,other_kind,first,second,fold,site,weight"]
    for n in range(24):
        splits = ["val" if is_val else "train" for is_val in (n < 6, n >= 18)]
        groups = [str(n // 6), f"site{n // 3}", str(n)]
        rows.append(",".join([f"p{n}.jpg", f"p{23 - n}.jpg", "abc"[n % 3], "abc"[n // 2 % 3], *splits, *groups]))
    (root / "table/rows.csv").write_text("\n".join(rows))
    for name, shift in (("labels.csv", 0), ("shifted.csv", 1)):
        (root / name).write_text("".join(f"p{n}.jpg,{samples.CLASSES[(n + shift) % 3]}\n" for n in range(24)))
    return root


@pytest.fixture
def start(inputs):
    """Trains with `stored` in a file like a run's own, of which nothing is refused, and with `flags`."""

    def start(stored, **flags):
        if "pretrained" in stored | flags and not (inputs / "earlier").exists():
            train(load_config(**SMALL | {"data_dir": inputs / "photos"}, seed=7, run_dir=inputs / "earlier"))
        # A run's config.yaml that lacks these would get the values of the releases before them.
        stored = {name: DEFAULTS[name] for name in ("split_seed", "only_torch_norms")} | SMALL | stored
        data = {}
        if stored.pop("tensors", False):
            items = [(torch.full((3, 6, 6), n / 10), n % 3) for n in range(24)]
            data = {"train_data": items[:18], "val_data": items[18:]}
        for settings in (stored, flags):
            settings |= {name: str(inputs / settings[name]) for name in PATHS if settings.get(name)}
        Path("stored.yaml").write_text(RUN_CONFIG_HEADING + yaml.safe_dump(stored))
        return train(load_config("stored.yaml", **flags, run_dir=tempfile.mkdtemp(dir=".")), **data).run_dir

    return start


@pytest.fixture(scope="module")
def outcomes():
    return {}


@pytest.fixture
def outcome(start, outcomes):
    """What a run did, without anything that only repeats its settings."""

    def outcome(stored, **flags):
        key = json.dumps([stored, flags], sort_keys=True)
        if key not in outcomes:
            spy.calls.clear()
            run = start(stored, **flags)
            files = sorted(run.glob("*.safetensors"))
            outcomes[key] = {
                "weights": [digest(file) for file in files],
                "metrics": [{k: v for k, v in line.items() if not TIMINGS.search(k)} for line in metrics(run)],
                "checkpoints": sorted(file.name for file in run.glob("checkpoints/*.pt")),
                "calls": spy.calls[-12:],
            }
        return outcomes[key]

    return outcome


def digest(file):
    tensors = safetensors.torch.load_file(file)
    return hashlib.sha256(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))).hexdigest()


def idle_case(name, need):
    value, beside = IDLE.get((name, need)) or EFFECTS[name]
    return value, beside | UNMET[need]


@cache
def functions_in(file):
    return {node.name for node in ast.parse((PROJECT / "tests" / file).read_text()).body if hasattr(node, "name")}


def test_every_setting_has_a_test_of_its_effect():
    assert sorted([*EFFECTS, *SHOWN_ELSEWHERE]) == sorted(SETTINGS)
    for test in SHOWN_ELSEWHERE.values():
        file, _, function = test.partition("::")
        assert function in functions_in(file), test


@pytest.mark.ci
def test_the_same_settings_have_the_same_outcome(outcome):
    assert outcome({}) == outcome({}, seed=0)


@pytest.mark.ci
@pytest.mark.parametrize("name", EFFECTS)
def test_a_setting_takes_effect(name, outcome):
    value, beside = EFFECTS[name]
    assert outcome(beside, **{name: value}) != outcome(beside)


@with_each_need
def test_a_setting_that_lacks_what_it_needs_is_refused(name, need, start):
    value, beside = idle_case(name, need)
    with pytest.raises(UserError, match=f"^{flag(name)} would do nothing .* It needs {re.escape(need.what)}"):
        start(beside, **{name: value})


@pytest.mark.ci
@with_each_need
def test_what_is_refused_would_indeed_do_nothing(name, need, outcome):
    value, beside = idle_case(name, need)
    assert outcome(beside | {name: value}) == outcome(beside)


def idle_of(line, **files):
    for name, text in files.items():
        Path(f"{name}.yaml").write_text(text)
    choices = Choices(config_from_flags(line.split())[0])
    choices.refuse_idle({})
    return choices.idle({})


def test_a_file_must_make_sense_but_what_comes_later_may_overrule_it():
    steps = "schedule: step\nlr_milestones: [3]\n"
    assert idle_of("--config a.yaml --schedule cosine", a=steps) == ["lr_milestones"]
    assert idle_of("--config a.yaml --config b.yaml", b="schedule: linear") == ["lr_milestones"]
    for line in ("--config c.yaml", "--config b.yaml --config c.yaml --seed 1"):
        with pytest.raises(UserError, match="lr_milestones in the config file would do nothing"):
            idle_of(line, c="lr_milestones: [3]")


def test_a_default_is_refused_as_a_flag_but_not_in_a_list_of_all_settings():
    assert idle_of("--config all.yaml", all=yaml.safe_dump(Config().as_dict())) == []
    with pytest.raises(UserError, match="--gossip-period would do nothing"):
        idle_of(f"--config mnist --gossip-period {DEFAULTS['gossip_period']}")


def test_what_a_script_sets_counts_as_a_flag():
    for config in (Config(ema_steps=4), dataclasses.replace(load_config("mnist"), ema_steps=4)):
        with pytest.raises(UserError, match="--ema-steps would do nothing"):
            Choices(config).refuse_idle({})


@pytest.mark.parametrize(
    "file",
    [*shipped_configs(), *sorted(PROJECT.glob("tests/fixtures/**/config.yaml"))],
    ids=lambda file: "/".join(file.parts[-3:]),
)
def test_no_shipped_recipe_and_no_stored_run_is_refused(file):
    Choices(load_config(file)).refuse_idle(dict.fromkeys(NEED_NAMES, lambda name: False))


def test_the_log_names_what_a_recipe_or_its_copy_sets_in_vain(photos, capsys):
    copy = shutil.copy(PROJECT / "configs/resnet50-goyal.yaml", "mine.yaml")
    small = SMALL | {"data_dir": photos, "model": "mlp", "max_steps": 1}
    for number, recipe in enumerate(["resnet50-goyal", copy]):
        train(load_config(recipe, **small, optimizer="adagrad", run_dir=str(number)))
        assert "These settings of the config do nothing in this run: nesterov.\n" in capsys.readouterr().out


def test_zero_gamma_is_refused_for_a_model_without_residual_blocks(start):
    with pytest.raises(UserError, match="--zero-gamma would do nothing"):
        start({"model": "mlp"}, zero_gamma=True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"loss": "bce", "loss_options": {"sum_classes": "false"}}, "option sum_classes as text. Write true or false"),
        ({"loss": "bce", "loss_options": {"sum_classes": "n"}}, "option sum_classes as text"),
        ({"loss": "bce", "loss_options": {"threshold": "0.2"}}, "option threshold as text. Write the number"),
        ({"model": "resnet18", "model_options": {"zero_init_residual": "False"}}, "zero_init_residual as text"),
        ({"optimizer_options": {"momentum": 0.1}, "momentum": 0.5}, "--momentum would do nothing"),
        ({"optimizer": "adam", "optimizer_options": "betas=0.1,0.2", "momentum": 0.5}, "--momentum would do nothing"),
    ],
)
def test_an_option_that_is_misread_or_overrules_a_setting_is_refused(flags, words, start):
    with pytest.raises(UserError, match=words):
        start({}, **flags)


def test_evaluate_and_export_refuse_the_flags_of_training():
    with pytest.raises(UserError, match="--lr, --dropout would do nothing in `hvdtrain evaluate`"):
        settings_for("run", ["--lr", "1", "--image-size", "8", "--dropout", "0.1"])
    with pytest.raises(UserError, match=r"^--precision would do nothing in `hvdtrain export`"):
        export.main(["run", "model.pt2", "--device", "cpu", "--precision", "fp16"], None)


@pytest.mark.parametrize(
    ("variable", "settings", "threads"),
    [("3", {}, 3), ("5,1", {}, 5), ("3", {"threads": 2}, 2), ("3", {"deterministic": True}, 1)],
)
def test_omp_num_threads_is_obeyed(variable, settings, threads, start):
    os.environ["OMP_NUM_THREADS"] = variable
    start({"threads": "auto", "max_steps": 1} | settings)
    assert spy.calls[-1][4] == threads


def test_omp_num_threads_is_obeyed_by_a_resume_and_by_evaluate(start):
    run = start({"threads": "auto", "max_steps": 1})
    os.environ["OMP_NUM_THREADS"] = "3"
    train(load_config(run, run_dir=run, max_steps=2))
    assert spy.calls[-1][4] == 3
    os.environ["OMP_NUM_THREADS"] = "5"
    evaluation(run)
    assert spy.calls[-1][4] == 5


def test_a_bar_can_be_had_in_a_file(start, capsys):
    for progress in ("auto", "bar"):
        start({"progress": progress, "max_steps": 1})
        assert ("\r" in "".join(capsys.readouterr())) == (progress == "bar")


def test_batches_are_pinned_beside_a_gpu_unless_that_is_turned_off(monkeypatch):
    monkeypatch.setattr(loader_setup, "make_reader", Mock())
    monkeypatch.setattr(loader_setup, "Loader", lambda reader, processes, threads, pins, beat: Mock(pins=pins))
    job = Mock(topology=Mock(cores=4, device=torch.device("cuda")))
    for pins in (True, False):
        assert loader_setup.make_loader(job, Config(pin_memory=pins), None, None).pins == pins


@pytest.mark.parametrize(("dataset", "offline"), [("mnist", True), ("cifar10", False)])
def test_a_download_is_told_its_mirror_and_whether_it_is_offline(dataset, offline, start, monkeypatch):
    del os.environ["HVDTRAIN_OFFLINE"]  # the stand-in opens no connection
    locate = Mock(side_effect=UserError("not here"))
    monkeypatch.setattr(f"hvdtrain.data.downloads.{dataset}.locate", locate)
    with pytest.raises(UserError, match="not here"):
        start({"data_dir": None, "dataset": dataset, "offline": offline, f"{dataset}_mirror": "http://127.0.0.1/"})
    assert locate.call_args.args[:2] == (offline, "http://127.0.0.1/")


@pytest.mark.ci
def test_the_period_changes_gossip(digits):
    gossip = {"config": "mnist-gossip", "data_dir": digits, "val_holdout": 0, "max_steps": 3}
    train_many(2, [gossip | {"gossip_period": period, "run_dir": str(period)} for period in (1, 3)])
    assert digest("1/model.safetensors") != digest("3/model.safetensors")
