"""Runs on every rank: trains each of a list of settings, and writes down whenever the host waits for the device.

A wait either drains the device, as .item() and a blocking copy do, or is for an event, or polls one. The clock is
the number of backward passes that have been queued. Horovod's own wait for its sums is not seen.
"""

import json
import sys
import traceback
import warnings
from pathlib import Path

import torch

import hvdtrain
from hvdtrain.runtime.ranks.launcher import detect
from tests.support import models

seen = {}


def counted(num_classes):
    model = models.tiny(num_classes)
    model.register_forward_hook(watch_backward)
    return model


def watch_backward(model, inputs, scores):
    def count(gradient):
        seen["passes"] += 1

    if scores.requires_grad and scores.is_cuda:
        scores.register_hook(count)
        if seen["reads_a_score"]:
            scores[0, 0].item()


def note_drain():
    ours = [
        frame for frame in traceback.extract_stack() if Path(hvdtrain.__file__).parent in Path(frame.filename).parents
    ]
    seen["drains"].append({"at": seen["passes"], "where": f"{ours[-1].filename}:{ours[-1].lineno}" if ours else ""})


def note_warning(message, *details):
    if "called a synchronizing" in str(message):
        note_drain()


def note_record(event, *stream):
    event.recorded_at, event.polled = seen["passes"], False


def note_wait(event):
    seen["events"].append({"at": seen["passes"], "recorded_at": getattr(event, "recorded_at", None)})


def note_poll(event):
    if not getattr(event, "polled", False):
        event.polled = True
        seen["polls"].append(seen["passes"])


def before(owner, name, note):
    function = getattr(owner, name)

    def noted(*args, **kwargs):
        note(*args)
        return function(*args, **kwargs)

    setattr(owner, name, noted)


before(torch.cuda.Event, "record", note_record)
before(torch.cuda.Event, "synchronize", note_wait)
before(torch.cuda.Event, "query", note_poll)
before(torch.cuda, "synchronize", lambda *device: note_drain())
for settings in json.loads(sys.argv[1]):
    seen.update(passes=0, drains=[], events=[], polls=[], reads_a_score=settings.pop("reads_a_score", False))
    config = hvdtrain.load_config("mnist.yaml", **settings)
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = note_warning
    torch.cuda.set_sync_debug_mode("warn")
    hvdtrain.train(config, model=counted)
    (config.run_dir / f"waits-{detect().rank}.json").write_text(json.dumps(seen))
