"""Checks whether a job will run, and how fast. Run it alone, or on every rank of an allocation."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hvdtrain.commands.arguments import Parser
from hvdtrain.config.flags import read_flags
from hvdtrain.config.loading import load
from hvdtrain.errors import EXIT_BAD_INPUT, JobError, UserError
from hvdtrain.files import to_json
from hvdtrain.runtime.ranks.launcher import detect
from hvdtrain.runtime.supervision.stopping import StopSignals
from hvdtrain.runtime.text import show


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("doctor", __doc__, "You can add the flags of your job, such as --config, --data-dir and --run-dir.")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--check-data", action="store_true", help="decode every image, and list the unreadable ones")
    options, flags = parser.parse_known_args(arguments)
    files, overrides = read_flags(flags)
    config = load(files, {"start_timeout": 45} | overrides)
    from hvdtrain.runtime.job import exit_job, start_job

    try:
        with start_job(config.runtime, signals, quiet=options.json) as job:
            from hvdtrain.doctor.diagnosis import diagnose

            findings, measured = diagnose(job, config, options.check_data)
            healthy = all(finding.level != "error" for finding in findings)
            if job.world.is_root and options.json:
                ranks = [asdict(member) for member in job.topology.members]
                _print_json(healthy, [asdict(finding) for finding in findings], ranks=ranks, **measured)
            elif job.world.is_root:
                lines = [f"{each.level:9}{each.topic:12}{each}" for each in findings]
                show(job.topology.table(), "", *lines)
                print("\nA job should run here." if healthy else "\nFix the errors above before you start a job.")
    except UserError as error:
        if options.json and detect().rank == 0:
            _print_json(False, [{"level": "error", "topic": "start-up", "message": str(error), "hosts": []}])
        if not isinstance(error, JobError):
            raise
        exit_job(EXIT_BAD_INPUT)
    exit_job(0 if healthy else EXIT_BAD_INPUT)


def _print_json(healthy: bool, findings: list[dict[str, Any]], **more: Any) -> None:
    print(to_json({"ok": healthy, "findings": findings, **more}), flush=True)
