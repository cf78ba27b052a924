"""Runs the command line in forks of one process that has imported torch, which is most of a small command's time."""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

LIMIT_SECONDS = 240


@contextmanager
def command_line():
    """Gives a function that acts as `python -m hvdtrain` would, in the caller's folder and environment."""

    def hvdtrain(*arguments, code=0):
        with tempfile.TemporaryDirectory() as streams:
            request = [list(map(str, arguments)), os.getcwd(), dict(os.environ), streams]
            print(json.dumps(request), file=server.stdin, flush=True)
            ended_with = int(server.stdout.readline())
            out, err = (Path(streams, name).read_text() for name in "12")
        assert ended_with == code, f"exit code {ended_with}:\n{out}{err}"
        return SimpleNamespace(out=out, err=err)

    with subprocess.Popen([sys.executable, "-P", __file__], stdin=-1, stdout=-1, text=True) as server:
        yield hvdtrain


def become_command(arguments, folder, environment, streams):
    signal.alarm(LIMIT_SECONDS)
    for number in (1, 2):
        os.dup2(os.open(f"{streams}/{number}", os.O_WRONLY | os.O_CREAT), number)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [folder, *environment["PYTHONPATH"].split(os.pathsep)]
    sys.argv[1:] = arguments
    runpy.run_module("hvdtrain", run_name="__main__", alter_sys=True)
    sys.exit()


if __name__ == "__main__":
    import torchvision  # noqa: F401

    gc.freeze()  # or each fork's collector would copy every page
    for line in sys.stdin:
        if not (child := os.fork()):
            become_command(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
