"""`hvdtrain evaluate` and `predict`, in this process."""

from contextlib import contextmanager
from pathlib import Path

from hvdtrain.commands.evaluate import settings_for
from hvdtrain.data.loading import WORKER_MODULE
from hvdtrain.evaluation.evaluate import Asked, evaluate
from hvdtrain.evaluation.predict import Predictor, as_json
from hvdtrain.runtime.job import start_job
from hvdtrain.runtime.supervision.stopping import StopSignals


@contextmanager
def _job(config):
    signals = StopSignals()
    try:
        with start_job(config.runtime, signals, WORKER_MODULE) as job:
            yield job
    finally:
        signals.restore()


def evaluation(weights, *flags, split="validation"):
    config, name = settings_for(str(weights), list(map(str, flags)))
    with _job(config) as job:
        return evaluate(job, config, name, Asked(split))


def predictions(weights, places, config, top, classes=None):
    found = []
    with _job(config) as job:
        Predictor(job, config, str(weights), classes, top).run(list(map(Path, places)), found.extend)
    return found


def predict(*arguments, **options):
    return map(as_json, predictions(*arguments, **options))
