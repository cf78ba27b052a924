"""Shows whether runs are running or waiting, their progress, why they last stopped, and what they cost."""

import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdtrain.commands.arguments import Parser, path
from hvdtrain.commands.tables import aligned
from hvdtrain.errors import Status, UserError
from hvdtrain.files import to_json
from hvdtrain.runs import command as commands
from hvdtrain.runs import provenance, standing, time_spent
from hvdtrain.runs.finding import find_runs
from hvdtrain.runs.standing import DAMAGE, HAS_A_JOB, State
from hvdtrain.runtime.console import format_bytes, format_duration
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.options import runs_folder
from hvdtrain.runtime.supervision.heartbeat import Phase
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import join_lines, shell_word, show
from hvdtrain.tasks.names import main_metric_in

Standing = dict[str, Any]
CAUSE_WIDTH = 60


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("status", __doc__)
    parser.add_argument(
        "paths", metavar="PATH", nargs="*", type=path, help="run folders, or folders to search for runs [default: runs]"
    )
    parser.add_argument("--json", action="store_true", help="print JSON: an object for one run, or else a list")
    options = parser.parse(arguments)
    paths = options.paths or [runs_folder()]
    runs = find_runs(paths)
    if len(paths) == 1 and runs[0].path == Path(os.path.normpath(paths[0])):
        found = standing.inspect(runs[0], standing.queue_of(runs[:1]), may_wait=True) | _size(runs[0])
        print(to_json(found) if options.json else describe(found))
    else:
        standings = list(_readable(runs))
        print(to_json(standings) if options.json else _as_table(standings).rstrip())
    return 0


def _readable(runs: list[RunFolder]) -> Iterator[Standing]:
    queue = standing.queue_of(runs)
    for run in runs:
        try:
            yield standing.inspect(run, queue) | _size(run)
        except (UserError, *DAMAGE) as error:
            show(f"Skipped {run.path}: its files are damaged, or are not hvdtrain's ({error}).", file=sys.stderr)


def _size(run: RunFolder) -> dict[str, int]:
    files = (Path(folder, name) for folder, _, names in os.walk(run.path) for name in names)
    return {"bytes": standing.bytes_of(files)}


def _as_table(standings: list[Standing]) -> str:
    shared = os.path.commonpath([os.path.dirname(each["run_dir"]) for each in standings] or ["/"])
    labels = {main_metric_in(each).label for each in standings if each["step"]} or {main_metric_in({}).label}
    heading = f"best {labels.pop()}" if len(labels) == 1 else "best"
    rows = []
    for each in standings:
        main = main_metric_in(each)
        best = each[main.name_of_best]
        shown = main.describe if heading == "best" else main.format
        rows.append(
            {
                "run": os.path.relpath(each["run_dir"], shared),
                "status": each["status"],
                "job": each["slurm_job"] or "-",
                "progress": f"{each['step'] / each['last_step']:.0%}" if _has_progress(each) else "-",
                "left": "-" if each["seconds_left"] is None else format_duration(each["seconds_left"]),
                heading: "-" if best is None else shown(best),
                "size": format_bytes(each["bytes"]),
                "last stop": _short_cause(each),
            }
        )
    return aligned(rows)


def _has_progress(status: Standing) -> bool:
    return status["step"] is not None and bool(status["last_step"])


def _short_cause(status: Standing) -> str:
    if status["status"] != Status.FAILED or not status["last_stop"]:
        return str(status["stop_reason"] or "-")
    message = status["last_stop"].replace(status["run_dir"], "RUN")
    return textwrap.shorten(f"{status['stop_reason']}: {message}", CAUSE_WIDTH, placeholder="...")


def describe(status: Standing) -> str:
    lines = {"status": _state(status), **_progress(status), **_speed(status)}
    lines["checkpoint"] = status["checkpoint"] or ("removed" if status["status"] == Status.FINISHED else "none yet")
    if status["last_stop"]:
        # A message says how to go on, which would start a second job.
        has_a_job = status["status"] in HAS_A_JOB
        lines["last stop"] = status["stop_reason"] if has_a_job else f"{status['stop_reason']}: {status['last_stop']}"
    if status["slurm_log"]:
        lines["Slurm log"] = status["slurm_log"]
    if status["elapsed_seconds"]:
        lines["elapsed"] = f"{format_duration(status['elapsed_seconds'])}, {status['useful_share']:.0%} of it training"
    lines |= {f"restart {number}": _describe_restart(each) for number, each in enumerate(status["restarts"], 1)}
    lines["size"] = format_bytes(status["bytes"])
    if status["status"] in (Status.STOPPED, Status.FAILED, State.DEAD) and status["step"] is not None:
        lines["to go on"] = _way_to_go_on(RunFolder(Path(status["run_dir"])), has_job=bool(status["slurm_job"]))
    return join_lines(f"{name:11} {text}" for name, text in lines.items())


def _way_to_go_on(run: RunFolder, has_job: bool) -> str:
    """A run from Python has no frozen command, and only its script has its objects."""
    if not commands.is_saved_in(run.frozen) and (script := provenance.recorded(run).get("command")):
        return f"run {script} again, with the same launcher and arguments"
    command = "submit [sbatch options] --" if has_job else "train"
    return f"hvdtrain {command} --run-dir {shell_word(run.path)}"


def _state(status: Standing) -> str:
    facts = []
    if status["status"] == State.RUNNING:
        facts.append(f"alive {status['seconds_since_sign_of_life']} s ago on {status['host']}")
    if status["slurm_job"]:
        facts.append(f"Slurm job {status['slurm_job']}")
    if status["slurm_reason"] not in (None, "", "None"):
        facts.append(f"reason: {status['slurm_reason']}")
    if status["status"] not in HAS_A_JOB and status["slurm_state"] not in (None, "GONE"):
        facts.append(f"which is {status['slurm_state']}")
    return f"{status['status']} ({', '.join(facts)})" if facts else str(status["status"])


def _progress(status: Standing) -> dict[str, str]:
    lines = {}
    if phase := status["phase"]:
        lines["phase"] = "validating" if phase == Phase.VALIDATING else phase
    if _has_progress(status):
        lines["progress"] = (
            f"step {status['step']} of {status['last_step']} ({status['step'] / status['last_step']:.0%})"
        )
    if status["seconds_left"] is not None:
        lines["time left"] = format_duration(status["seconds_left"])
        if phase == Phase.VALIDATING:
            lines["time left"] += " after this validation"
        if status["slurm_time_left"]:
            lines["time left"] += f"; the allocation has {status['slurm_time_left']} left"
    main = main_metric_in(status)
    if status[main.name] is not None:
        value = main.format(status[main.name])
        if status[main.name_of_best] not in (None, status[main.name]):
            value += f" (the best weights: {main.format(status[main.name_of_best])})"
        lines[main.label] = f"{value}  {status['val_warning'] or ''}".rstrip()
    return lines


def _speed(status: Standing) -> dict[str, str]:
    lines = {}
    if status["train_loss"] is not None and status["status"] == State.RUNNING:
        lines["loss"] = f"{status['train_loss']:.4f}"
    if status["images_per_second"]:
        lines["throughput"] = f"{status['images_per_second']:,.1f} images/s"
    if status["time_fractions"]:
        lines["time"] = time_spent.describe(status["time_fractions"])
    if status["advice"]:
        lines["advice"] = status["advice"]
    return lines


def _describe_restart(restart: dict[str, Any]) -> str:
    where = f" on {restart['host']}" if restart["host"] else ""
    lost = "not known" if restart["steps_lost"] is None else restart["steps_lost"]
    return f"{restart['cause'] or 'cause not recorded'}{where}; steps lost: {lost}"
