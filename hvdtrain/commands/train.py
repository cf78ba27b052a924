"""Trains a recipe under any launcher, or resumes its run."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from hvdtrain.config import Config
from hvdtrain.config.flags import config_from_flags, settings_help
from hvdtrain.errors import EXIT_FINISHED, EXIT_STOPPED, JobError, Status
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision import streams
from hvdtrain.runtime.supervision.stopping import StopSignals

USAGE = "usage: hvdtrain train --config FILE [--setting VALUE ...]"
FULL_SIZED = {"images": "ImageNet", "mnist": "MNIST", "cifar10": "CIFAR-10"}
EXITS = "exit codes: 0 finished, 2 bad input or set-up, 75 stopped with a checkpoint, 1 anything else"


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    if {"-h", "--help"} & set(arguments):
        if detect().rank == 0:
            print(f"{USAGE}\n\n{__doc__}\n\n{settings_help()}\n\n{EXITS}")
        return EXIT_FINISHED
    config, name = config_from_flags(arguments)
    if config.dry_run:
        signals.restore()
        if detect().rank == 0:
            print(plan(config, detect().size))
        return EXIT_FINISHED
    from hvdtrain.runtime.job import exit_job
    from hvdtrain.training.start import training_job

    streams.forgive_failed_writes()
    gc.disable()  # the imports make no garbage, and looking for some delays every restart
    try:
        with training_job(config, signals) as (job, tracker):
            from hvdtrain.training import run

            gc.freeze()
            gc.enable()
            summary = run.train(job, tracker, config, name, run.Supplied())
            code = EXIT_STOPPED if summary["status"] == Status.STOPPED else EXIT_FINISHED
    except JobError as error:
        code = error.exit_code
    exit_job(code)


def plan(config: Config, ranks: int) -> str:
    """Reads the data's index if the data is named, and otherwise plans for the full-sized data set."""
    import yaml

    from hvdtrain.data import datasets
    from hvdtrain.data.splits import choosing
    from hvdtrain.models.building import factory
    from hvdtrain.optim.schedule import Schedule
    from hvdtrain.training.supplied import Supplied

    if config.model:
        factory(config.model, 1, 1)
    Supplied().parts(config)
    if (config.data_dir or config.train_dir) and not config.synthetic:
        datasets.check_paths(config)
        index = datasets.find_index(config, print, lambda _: None)
        dataset = choosing.for_training(datasets.of_index(index, index.identities()), config)
        samples = len(dataset.train_rows)
        data = f"{dataset.name}, {len(dataset.classes)} classes"
    else:
        samples = datasets.SYNTHETIC[config.dataset][0]
        samples -= int(config.val_holdout if config.val_holdout >= 1 else config.val_holdout * samples)
        data = f"none named, so planning for {FULL_SIZED[config.dataset]}"
    schedule = Schedule(config, samples)
    epochs = [0, config.warmup_epochs, *config.lr_milestones, *config.resize_epochs, config.epochs / 2]
    steps = sorted({round(epoch * schedule.steps_per_epoch) for epoch in epochs} | {schedule.total_steps - 1})
    rows = [
        f"{step:9,}{step / schedule.steps_per_epoch:9.2f}{schedule.lr(step):12.4g}{schedule.image_size(step):7}"
        for step in steps
    ]
    settings = yaml.safe_dump(replace(config, dry_run=False).as_dict(), sort_keys=False, default_flow_style=None)
    heading = f"Data: {data}; {samples:,} images to train on. Ranks: {ranks}."
    return "\n".join([settings, heading, *schedule.describe(ranks), "", "     step    epoch        rate  image", *rows])
