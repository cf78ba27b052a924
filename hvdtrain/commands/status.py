"""Says whether a run is alive, how far it is, why it last stopped, and what it has cost. It only reads."""

import time
from collections.abc import Sequence
from typing import Any

from hvdtrain.commands.arguments import Parser, path
from hvdtrain.errors import FailureReason, Status, UserError, missing_path
from hvdtrain.files import read_json, to_json
from hvdtrain.runtime.console import format_duration
from hvdtrain.runtime.folder import cost
from hvdtrain.runtime.folder.lease import is_alive, read_lease
from hvdtrain.runtime.folder.post_mortem import cause_of_death
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import join_lines
from hvdtrain.tasks import MAIN_METRIC

# Of a job that has written no Status.
RUNNING = "running"
DEAD = "dead"


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("status", __doc__)
    parser.add_argument("run", type=path, help="the run folder")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse(arguments)
    if not options.run.is_dir():
        raise missing_path("The run folder", options.run)
    status = inspect(RunFolder(options.run))
    print(to_json(status) if options.json else describe(status))
    return 0


def inspect(run: RunFolder) -> dict[str, Any]:
    attempt = run.latest_attempt()
    summary = read_json(run.summary)
    if not attempt.number and not summary:
        raise UserError(f"{run.path} holds no run. Name the folder that has config.yaml and checkpoints/ in it.")
    lease = read_lease(attempt)
    age = time.time() - lease.get("renewed", time.time())
    alive = is_alive(attempt)
    last_stop = summary.get("message")
    state = RUNNING if alive else summary.get("status", Status.FAILED)
    if not alive and attempt.number and not lease.get("ended") and not attempt.summary():
        state = DEAD
        last_stop = cause_of_death(attempt).message
    saved = sorted(run.checkpoints.glob("step-*.pt"))
    progress = lease if state in (RUNNING, DEAD) else summary
    return {
        "status": state,
        "step": progress.get("step", summary.get("step")),
        "last_step": progress.get("last_step", summary.get("last_step")),
        "seconds_left": lease.get("seconds_left") if alive else None,
        "host": lease.get("host"),
        "slurm_job": lease.get("slurm", "").partition(".")[0] or None,
        "seconds_since_sign_of_life": round(age),
        "checkpoint": saved[-1].name if saved else None,
        MAIN_METRIC.name: progress.get(MAIN_METRIC.name, summary.get(MAIN_METRIC.name)),
        "val_warning": progress.get("val_warning", summary.get("val_warning")),
        "stop_reason": FailureReason.KILLED if state == DEAD else summary.get("stop_reason"),
        "last_stop": last_stop,
        **cost.of_run(run, is_running=alive),
    }


def describe(status: dict[str, Any]) -> str:
    lines = {"status": status["status"]}
    if status["status"] == RUNNING:
        job = f", Slurm job {status['slurm_job']}" if status["slurm_job"] else ""
        lines["status"] = f"running (alive {status['seconds_since_sign_of_life']} s ago on {status['host']}{job})"
    if status["step"] is not None and status["last_step"]:
        step = status["step"]
        last = status["last_step"]
        lines["progress"] = f"step {step} of {last} ({step / last:.0%})"
    if status["seconds_left"] is not None:
        lines["time left"] = format_duration(status["seconds_left"])
    if status[MAIN_METRIC.name] is not None:
        value = MAIN_METRIC.format(status[MAIN_METRIC.name])
        lines[MAIN_METRIC.label] = f"{value}  {status['val_warning'] or ''}".rstrip()
    lines["checkpoint"] = status["checkpoint"] or "none yet"
    if status["last_stop"]:
        lines["last stop"] = f"{status['stop_reason']}: {status['last_stop']}"
    if status["elapsed_seconds"]:
        lines["elapsed"] = f"{format_duration(status['elapsed_seconds'])}, {status['useful_share']:.0%} of it training"
    lines |= {f"restart {number}": _describe_restart(each) for number, each in enumerate(status["restarts"], 1)}
    return join_lines(f"{name:11} {text}" for name, text in lines.items())


def _describe_restart(restart: dict[str, Any]) -> str:
    where = f" on {restart['host']}" if restart["host"] else ""
    lost = "not known" if restart["steps_lost"] is None else restart["steps_lost"]
    return f"{restart['cause'] or 'cause not recorded'}{where}; steps lost: {lost}"
