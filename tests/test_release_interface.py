"""The commands, flags, settings, exit codes and Python names that the manual of release 0.1.0 shows."""

import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch
import yaml

from hvdtrain import Config, Result, UserError, load_config, train
from tests.support.flags import config_from_flags
from tests.support.jobs import summary
from tests.support.release import COMMANDS, assert_holds

pytestmark = pytest.mark.usefixtures("released_project")

# Every setting, at a value that is not its default. Those in one group can be given together.
SETTINGS = yaml.safe_load("""
- {data_dir: /data, val_holdout: 0.25, dataset: mnist, mnist_mirror: 'http://127.0.0.1/', offline: true,
   max_skipped_share: 0.5, stage_dir: /scratch, synthetic: true, model: mlp, pretrained: some.pt,
   freeze_backbone: true, dropout: 0.5, init: he_fan_in, head_std: 0.5, zero_gamma: true, image_size: 64,
   val_image_size: 72, val_resize: 80, start_image_size: 32, resize_epochs: [1, 2], mean: [0.5], std: [0.25],
   random_crop: false, crop_min_area: 0.5, flip: false, trivial_augment: true, random_erasing: 0.5, repeats: 2,
   mixup: 0.5, cutmix: 0.5, epochs: 9, schedule_epochs: 8, global_batch_size: 64, max_batch_size: 32, lr: 0.5,
   reference_batch_size: 32, scale_lr: false, schedule: step, warmup_epochs: 1.5, warmup_from: 0.5,
   lr_milestones: [3, 6], final_lr: 0.25, lr_by_epoch: true, optimizer: lars, momentum: 0.5, nesterov: true,
   weight_decay: 0.5, no_decay_on: nothing, label_smoothing: 0.5, clip_grad_norm: 0.5, ema_decay: 0.5, ema_steps: 2,
   seed: 2, precision: bf16, sync: gossip, gossip_period: 3, device: cpu, batch_size: 8, val_batch_size: 4,
   memory_limit: 2147483648, num_workers: 2, pin_memory: false, threads: 2, channels_last: false, compile: true,
   deterministic: true, interface: lo, require_infiniband: true, run_dir: /run-dir, max_steps: 2,
   time_limit_minutes: 2, checkpoint_minutes: 2, checkpoint_steps: 2, keep_checkpoints: 4, log_steps: 2,
   progress: lines, stall_timeout: 2, start_timeout: 2, profile: true}
- {train_dir: /train, val_dir: /val, val_labels: /labels, fp16_allreduce: true, synthetic: true, model: mlp}
""")
WORDS = {
    "dataset": "images mnist",
    "init": "default he_fan_in",
    "schedule": "cosine step linear quadratic constant",
    "warmup_from": "reference",
    "optimizer": "sgd adam adamw lars",
    "no_decay_on": "nothing norm norm_and_bias",
    "precision": "auto fp32 fp16 bf16",
    "sync": "allreduce gossip",
    "device": "auto cpu cuda",
    "progress": "auto bar lines",
    **dict.fromkeys(["batch_size", "num_workers", "threads"], "auto"),
}
RECIPES = "finetune mnist mnist-gossip resnet50 resnet50-fast resnet50-goyal resnet50-lars resnet50-v2"
SUMMARY_KEYS = (
    "status stop_reason message dataset step world_size batch_size global_batch_size train_samples val_samples "
    "val_top1 val_top5 val_loss images_per_second skipped_images best_checkpoint"
)
RUN_FILES = "config.yaml summary.json metrics.jsonl tensorboard model.safetensors checkpoints logs/train.log"


def as_flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}"


def planned(hvdtrain, *flags):
    return yaml.safe_load(hvdtrain("train", *flags).out.partition("\n\n")[0])


@pytest.mark.parametrize("settings", SETTINGS)
def test_every_setting_is_a_flag_a_key_and_an_argument(settings):
    del os.environ["HVDTRAIN_OFFLINE"]  # nothing is trained
    Path("all.yaml").write_text(yaml.safe_dump(settings))
    for flags in ([as_flag(*item) for item in settings.items()], ["--config", "all.yaml"]):
        assert_holds(config_from_flags(flags)[0].as_dict(), settings)
    for config in (Config(**settings), load_config(**settings)):
        assert_holds(json.loads(json.dumps(dataclasses.asdict(config), default=str)), settings)


def test_every_word_and_recipe_is_known():
    for name, words in WORDS.items():
        for word in words.split():
            assert getattr(load_config(**{name: word}, lr_milestones=[1]), name) == word
    assert all(load_config(f"{name}.yaml") == load_config(name) != load_config() for name in RECIPES.split())


def test_horovod_s_names_and_the_variables_set_their_settings(hvdtrain):
    os.environ.update(HVDTRAIN_INTERFACE="lo", HVDTRAIN_MNIST_MIRROR="http://127.0.0.1/")
    flags = "--model mlp --wd 0.5 --test-batch-size 7 --log-interval 3 --no-cuda --use-mixed-precision --local_rank=0"
    expected = {"weight_decay": 0.5, "val_batch_size": 7, "log_steps": 3, "device": "cpu", "precision": "fp16"}
    expected |= {"offline": True, "interface": "lo", "mnist_mirror": "http://127.0.0.1/"}
    assert_holds(planned(hvdtrain, *flags.split(), "--dry-run"), expected)


def test_exit_codes_and_what_a_run_leaves(hvdtrain):
    command = ["train", *COMMANDS["mnist"], "--run-dir", "run"]
    hvdtrain(*command, "--lr", "fast", code=2)
    hvdtrain(*command, "--time-limit-minutes", 0, code=75)
    assert summary()["status"] == "stopped" and set(SUMMARY_KEYS.split()) <= set(summary())
    hvdtrain(*command, code=0)
    assert summary()["status"] == "finished" and None not in map(summary().get, SUMMARY_KEYS.split())
    assert all(Path("run", name).exists() for name in RUN_FILES.split())
    os.environ["FAULT"] = "raise 0 2"
    faulty = ["--model", "tests.support.models:convolutional", "--run-dir", "failed"]
    hvdtrain("train", *COMMANDS["packed"], *faulty, code=1)
    assert summary("failed")["status"] == "failed" and {"message", "rank", "host"} <= set(summary("failed")["error"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--launcher srun --mpi none --ranks 3 --config mnist.yaml", ["srun --mpi=none", "--ntasks=3", " train --c"]),
        ("--launcher mpirun -n 3 --hosts localhost:3 doctor --interface lo", ["-np 3 -H localhost:3", " doctor "]),
        ("-np 3 -H localhost:3 evaluate runs/packed --interface lo", ["-np 3 -H localhost:3", " evaluate runs/packed"]),
    ],
)
def test_launch(flags, expected, hvdtrain):
    printed = hvdtrain("launch", "--dry-run", *flags.split()).out
    assert all(part in printed for part in expected), printed


def test_doctor(hvdtrain):
    Path("photos/train/n01/cut.jpg").write_bytes(b"\xff\xd8")
    flags = ["--config", "resnet50.yaml", "--data-dir", "photos", "--max-skipped-share", 0.5, "--run-dir", "run"]
    report = json.loads(hvdtrain("doctor", *flags, "--check-data", "--json").out)
    assert report["ok"] and any("cut.jpg" in finding["message"] for finding in report["findings"])


def test_evaluate_and_predict(hvdtrain):
    printed = hvdtrain("evaluate", "runs/packed", "--data-dir", "pack", "--json", "--output", "scores.json").out
    assert json.loads(printed) == json.loads(Path("scores.json").read_text())
    flags = ["--top", 1, "--json", "--model", "release_models:colour", "--device", "cpu", "--offline"]
    printed = hvdtrain("predict", "flowers.safetensors", "flowers/rose/rose_0_0.jpg", "photos/val/n01", *flags).out
    assert [len(image["predictions"]) for image in json.loads(printed)] == [1, 1, 1]


def test_pack(hvdtrain):
    Path("flat").mkdir()
    rows = [
        f"{path.rename(Path('flat', path.name)).name},{path.parent.name}" for path in Path("photos/val").glob("*/*")
    ]
    Path("labels.csv").write_text("\n".join(["image,label", *rows]))
    flags = "--val-dir flat --val-labels labels.csv --shorter-side 16 --quality 50 --shard-images 8 --threads 1"
    hvdtrain("pack", "photos/train", "new", *flags.split())
    assert {path.stem for path in Path("new").glob("*.tar")} == {"train-000000", "train-000001", "val-000000"}


def test_init(hvdtrain):
    hvdtrain("init", "new")
    scripts = ["apptainer", "job", "mnist", "mpirun", "pyxis", "resnet50", "scaling"]
    files = ["train.py", *(f"slurm/{name}.sh" for name in scripts), *(f"configs/{n}.yaml" for n in RECIPES.split())]
    assert all(Path("new", file).is_file() for file in files)


def test_install_horovod(hvdtrain):
    refused = hvdtrain("install-horovod", "--nccl", "--no-nccl", "--rebuild", "--source", "absent.tar.gz", code=2)
    assert "absent.tar.gz does not exist" in refused.err


def test_the_python_names():
    data = [(torch.full((1, 2, 2), number % 2 - 0.5), number % 2) for number in range(8)]
    unseen = [(2 * image, label) for image, label in data[:2]]
    config = load_config("mnist.yaml", global_batch_size=4, batch_size=4, run_dir="run")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
    result = train(config=config, model=module, train_data=data, val_data=unseen)
    fields = {"status": "finished", "run_dir": Path("run").absolute(), "val_top1": summary()["val_top1"]}
    assert result == Result(**fields, summary=summary()) and summary()["val_samples"] == 2
    with pytest.raises(UserError, match="lr was"):
        train(dataclasses.replace(config, lr=1), model=lambda num_classes: module, train_data=data, val_data=unseen)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lr = 1
