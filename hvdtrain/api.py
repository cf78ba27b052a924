"""Training from Python. torch is imported only when training starts."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain.config import Config, loading
from hvdtrain.errors import Status, UserError
from hvdtrain.migrations.settings import completed_layer
from hvdtrain.runtime.supervision import batch_script, streams
from hvdtrain.runtime.supervision.stopping import StopSignals

if TYPE_CHECKING:
    from hvdtrain.evaluation.trained import Trained
    from hvdtrain.own_loop.run import Run


@dataclass(frozen=True)
class Result:
    status: str  # finished, or stopped with a checkpoint to resume from
    run_dir: Path
    val_top1: float | None  # of a classifier. The summary has the metrics of every task
    summary: dict[str, Any]


def load_config(file: str | os.PathLike[str] | None = None, /, **overrides: Any) -> Config:
    """`file` is a path, a run folder or a recipe's name. Overrides beat the environment, which beats the file."""
    layers = loading.layers_of([] if file is None else [loading.find(file)])
    return loading.combine([completed_layer(layer) for layer in layers], loading.parse_keywords(overrides))


def train(
    config: Config,
    *,
    model: Any = None,
    train_data: Any = None,
    val_data: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    transform: Any = None,
    metric: Any = None,
    hooks: Sequence[Any] = (),
) -> Result:
    """Trains or resumes. Under a launcher every rank calls it, and gets the same result.

    `model` is a torch module, which is copied, or a function of `num_classes`. The data sets have a length,
    and give (image, label) by number. `loss` and `transform` are objects or their factories, and `optimizer` is
    a factory, such as a class. Bad input and failed training raise UserError.
    """
    from hvdtrain.runtime.folder.restarts import RUN_VARIABLE
    from hvdtrain.training.start import training_job

    if config.dry_run:
        raise UserError("dry_run is for the command line.")
    if train_data is None and val_data is not None:
        raise UserError("val_data needs train_data.")
    if not isinstance(hooks, Sequence):
        raise UserError("hooks must be a list, such as hooks=[MyHook()].")
    os.environ.pop(RUN_VARIABLE, None)  # a script may train several runs, and each finds its folder by its settings
    streams.replace_closed()
    signals = StopSignals()
    try:
        with training_job(config, signals) as (job, tracker):
            from hvdtrain.training import run

            supplied = run.Supplied(model, train_data, val_data, loss, optimizer, transform, hooks, metric)
            summary = run.train(job, tracker, config, supplied)
            if summary["status"] == Status.FINISHED and job.world.is_root:
                batch_script.forget_finished_run()  # before its lease ends, which `launch` takes for the ranks' end
    finally:
        signals.restore()
    return Result(summary["status"], Path(summary["run_dir"]), summary.get("val_top1"), summary)


def load(weights: str | os.PathLike[str], **settings: Any) -> "Trained":
    """A run folder, a file or a name, as `hvdtrain predict` takes them: a module in eval mode, on the CPU.

    The `settings`, such as `model`, say what the weights do not.
    """
    from hvdtrain.evaluation.trained import load_trained

    return load_trained(os.fspath(weights), load_config(**settings))


def open_run(run_dir: str | os.PathLike[str], **settings: Any) -> AbstractContextManager["Run"]:
    """For a training loop of your own. Every rank enters it; it connects them, takes the folder, and watches over them.

    The `settings` mean what those of `hvdtrain train` do. After a stop signal it saves, and exits with code 75.
    """
    from hvdtrain.own_loop.opening import opened

    return opened(run_dir, settings)
