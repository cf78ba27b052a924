"""Whether ranks that have ended start again, and where."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from hvdtrain import shared_files
from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FINISHED, EXIT_STOPPED, FailureReason, UserError
from hvdtrain.runtime.folder import cost, post_mortem
from hvdtrain.runtime.folder.run_folder import RunFolder
from hvdtrain.runtime.supervision.batch_script import ASKED, SPENT_VARIABLE, Note
from hvdtrain.runtime.supervision.blame import Failure
from hvdtrain.runtime.supervision.nodes import Allocation
from hvdtrain.runtime.text import show

RETRY_VARIABLE = "HVDTRAIN_RETRY"  # the number of this attempt; whoever sets it does the restarting
RUN_VARIABLE = "HVDTRAIN_RESTARTED_RUN"
BUDGET_VARIABLE = "HVDTRAIN_MAX_RETRIES"
DEFAULT_BUDGET = 2
BLAMES_TO_LEAVE_OUT = 2
CANNOT_EXECUTE_CODES = (126, 127)  # from a shell
FINAL_CODES = (EXIT_FINISHED, EXIT_BAD_INPUT, EXIT_STOPPED, *CANNOT_EXECUTE_CODES)
WOULD_RECUR = (FailureReason.BAD_INPUT, FailureReason.DIVERGED, FailureReason.OUT_OF_MEMORY, FailureReason.SAVE_FAILED)

Variables = dict[str, str]


@dataclass
class History:
    """What one attempt hands to the next. Under Slurm it outlives a requeue."""

    restarts: int = 0
    fruitless: int = 0  # restarts in a row that saved no new step
    run_dir: str = ""
    nodes: list[str] = field(default_factory=list)  # those of the last attempt; empty for all
    blamed: list[str] = field(default_factory=list)  # a node for each of its faults
    broken: list[str] = field(default_factory=list)  # nodes whose GPUs have failed

    @classmethod
    def load(cls) -> "History":
        return cls(**json.loads(Note.HISTORY.read() or "{}"))

    def save(self) -> None:
        Note.HISTORY.leave(json.dumps(asdict(self)))
        Note.LEFT_OUT.leave(",".join(self.left_out()))

    def left_out(self) -> dict[str, str]:
        """The nodes to avoid, each with the reason."""
        suspects = sorted(node for node in self.blamed if self.blamed.count(node) >= BLAMES_TO_LEAVE_OUT)
        return dict.fromkeys(suspects, "was blamed twice") | dict.fromkeys(self.broken, "has a faulty GPU")


def budget() -> int:
    text = os.environ.get(BUDGET_VARIABLE) or str(DEFAULT_BUDGET)
    if not text.isdecimal():
        raise UserError(f"{BUDGET_VARIABLE} is {text!r}. Set it to a whole number; 0 turns restarts off.")
    return int(text)


def after_failure(history: History, seconds: float, allocation: Allocation | None) -> Variables | None:
    """The variables with which to start the ranks again, or None. `seconds` have passed since their first start."""
    failure = post_mortem.settle()
    bad_hosts = (Note.BAD_HOSTS.read() or "").split()
    if bad_hosts:  # the ranks may have found that out before they took the run folder
        failure = replace(failure, reason=FailureReason.BAD_HOST, host=bad_hosts[0])
    _remember(history, failure, allocation)
    if not _leave_out(bad_hosts, history, allocation):
        return None
    # Ranks that have never met will not meet next time, unless one of their nodes has died.
    if not (history.run_dir or allocation or Note.RESUMES.read() == ASKED):
        return None
    if would_start_from_nothing():
        return None
    if _would_recur(failure):
        return None
    if _asked_to_stop(history):
        return None
    if budget() == 0:
        return None
    if history.fruitless >= budget():
        _say(f"giving up: restarts have saved no new step, and {BUDGET_VARIABLE} allows {budget()} of those.")
        return None
    history.restarts += 1
    if allocation and len(allocation.usable(history.left_out())) < allocation.min_nodes:
        remaining = allocation.describe(history.left_out())
        _say(f"only {remaining} are left, and --min-nodes is {allocation.min_nodes}.")
        Note.REQUEUE.leave()
        return None
    _say(f"starting the ranks again (restart {history.restarts}).")
    variables = {RETRY_VARIABLE: str(history.restarts), RUN_VARIABLE: history.run_dir, SPENT_VARIABLE: f"{seconds:.0f}"}
    if allocation:
        variables |= _choose_nodes(history, allocation)
    return variables


def would_start_from_nothing() -> bool:
    """A user's script has run, and nothing says that it keeps checkpoints."""
    return Note.SCRIPT_BEGAN.read() is not None and Note.RESUMES.read() is None


def after_requeue(history: History, allocation: Allocation | None) -> Variables:
    """Slurm may have handed back a node that was left out."""
    history.run_dir = ""  # the script may run several commands, and begins with its first
    if Note.ADVANCED.read() is not None:
        history.fruitless = 0
    if not allocation:
        return {}
    if len(allocation.usable(history.left_out())) < allocation.min_nodes:
        _say(f"the job got just {allocation.describe(history.left_out())} to trust, so it tries them all.")
        history.nodes = []
        history.blamed = [node for node in history.blamed if node not in allocation.tasks]
        history.broken = [node for node in history.broken if node not in allocation.tasks]
        return {}
    return _choose_nodes(history, allocation)


def _remember(history: History, failure: Failure, allocation: Allocation | None) -> None:
    if Note.ADVANCED.read() is not None:
        history.fruitless = 0
    elif history.restarts:
        history.fruitless += 1
    host = failure.host
    if allocation:
        used = history.nodes or list(allocation.tasks)
        dead = [node for node in used if node not in allocation.answering]
        named = allocation.node_of(host)
        # A dead node is the cause, whoever was named. And a lone node would be named for every fault.
        if dead:
            host = dead[0]
        elif len(used) > 1 and named:
            history.blamed.append(named)
    attempt = post_mortem.noted_attempt()
    if attempt:
        history.run_dir = str(attempt.run.path)
        cost.record(attempt, host=host)
    elif history.run_dir:
        cost.record_false_start(RunFolder(Path(history.run_dir)).latest_attempt(), host)


def _leave_out(hosts: list[str], history: History, allocation: Allocation | None) -> bool:
    """False if a restart would have to use one of them again."""
    if not allocation:
        return not hosts
    nodes = [allocation.node_of(host) for host in hosts]
    history.broken += filter(None, nodes)
    return all(nodes)


def _would_recur(failure: Failure) -> bool:
    if failure.reason in WOULD_RECUR:
        return True
    attempt = post_mortem.noted_attempt()
    if not attempt:
        return False
    return attempt.has_successor() or not attempt.folder.is_dir()  # the run was taken over, or removed


def _asked_to_stop(history: History) -> bool:
    if any(note.read() is not None for note in (Note.STOP_SIGNAL, Note.STOP_TIME_LIMIT)):
        return True
    if not history.run_dir:
        return False
    return shared_files.exists(RunFolder(Path(history.run_dir)).stop_file)


def _choose_nodes(history: History, allocation: Allocation) -> Variables:
    history.nodes = allocation.usable(history.left_out())
    if len(history.nodes) == len(allocation.tasks):
        return {}
    _say(f"going on with {allocation.describe(history.left_out())}, at the same global batch size.")
    return allocation.variables(history.nodes)


def _say(text: str) -> None:
    with suppress(OSError):
        show(f"hvdtrain: {text}", file=sys.stderr)
