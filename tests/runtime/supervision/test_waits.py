"""Only a job that makes no progress while it runs is stuck, and no wall clock has a say."""

import errno
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hvdtrain.data import supplied
from hvdtrain.data.augment.policies import Augmentation
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.loading.plan import BatchRequest
from hvdtrain.data.loading.reader import CHUNK_IMAGES, Reader
from hvdtrain.data.sources import Noise
from hvdtrain.files import read_json, write_json
from hvdtrain.runtime.options import RuntimeOptions
from hvdtrain.runtime.ranks.launcher import Launch
from hvdtrain.runtime.supervision import watchdog
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.heartbeat import Heartbeat
from hvdtrain.runtime.supervision.rescue import Rescue
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.supervision.votes import Voter
from tests.support.jobs import until


def test_a_rank_waits_for_another_as_long_as_that_one_advances():
    waiting, working = Heartbeat(), Heartbeat()
    for heartbeat in (waiting, working):
        heartbeat.share_in(Path("shared"), stall_timeout=0.5)
    working.beat()
    assert not Path("shared").exists()  # ordinary steps write nothing
    with waiting.collective():
        for _ in range(20):
            time.sleep(0.06)
            working.beat()
            assert not waiting.stalled_for(0.5)
        until(lambda: waiting.stalled_for(0.5), 10)


def test_reading_counts_as_progress_before_the_whole_is_read():
    beats, plain = [], Augmentation(resize_ratio=1)
    reader = Reader(Noise(8, 3, 2), range(1), 0, plain, plain)
    loader = Loader(reader, processes=0, threads=1, on_progress=lambda: beats.append("chunk"))
    next(loader.batches([BatchRequest(np.arange(3 * CHUNK_IMAGES), 8, None, 0)]))
    loader.close()
    supplied.labels([(torch.zeros(1), 0)] * 5, lambda: beats.append("item"))
    assert beats == ["chunk"] * 3 + ["item"] * 5


def test_a_roll_call_hears_a_rank_whose_clock_is_behind_but_not_an_earlier_launch():
    folder, signals = Path("shared"), StopSignals()
    signals.restore()
    folder.mkdir()
    write_json(folder / "rank-0.json", {"time": time.time() + 3600})
    dog = watchdog.Watchdog(Launch(rank=1, size=3), Heartbeat(), signals, folder, RuntimeOptions(), "lo")
    write_json(folder / "rank-2.json", {"time": time.time() - 3600})
    reports = dog._roll_call()
    dog.close()
    assert sorted(reports) == [1, 2] and reports[2] == read_json(folder / "rank-2.json")


def test_a_rank_leaves_although_the_run_s_mount_has_gone_stale(monkeypatch):
    def look_for_checkpoint():
        raise OSError(errno.ESTALE, "Stale file handle")

    signals = StopSignals()
    signals.restore()
    monkeypatch.setattr(watchdog, "leave", sys.exit)
    dog = watchdog.Watchdog(Launch(rank=1, size=2), Heartbeat(), signals, Path("shared"), RuntimeOptions(), "lo")
    dog.rescue = Rescue(SimpleNamespace(has_unsaved_steps=look_for_checkpoint), Path("shared"), 1, 2, print)
    with closing(dog), pytest.raises(SystemExit, match="1"):
        dog.fail(Failure("rank 0 was killed."))


def test_a_clock_that_jumps_does_not_use_up_the_time_limit(monkeypatch):
    signals = StopSignals()
    signals.restore()
    voter = Voter(SimpleNamespace(is_root=True), signals, RuntimeOptions(time_limit_minutes=10), None)
    monkeypatch.setattr(time, "time", lambda: signals.started + 3600)
    assert not voter.cast().time_limit
