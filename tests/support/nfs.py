"""What an NFS client remembers: a name that it found absent stays so until its folder is listed (nfs(5))."""

import errno
import io
import os
import subprocess
from pathlib import Path


class Client:
    """This process is the client. Another process stands for the other node, and writes behind its back."""

    def __init__(self, monkeypatch, mount):
        self._mount, self._absent = mount, set()
        monkeypatch.setattr(os, "stat", self._looking_up(os.stat))
        monkeypatch.setattr(os, "listdir", self._listing(os.listdir))
        monkeypatch.setattr(os, "scandir", self._listing(os.scandir))
        reading = self._looking_up(io.open)
        writing = io.open
        monkeypatch.setattr(
            io, "open", lambda file, mode="r", *a, **k: (reading if "r" in mode else writing)(file, mode, *a, **k)
        )

    def written_elsewhere(self, path, text="", after=0.0):
        script = 'sleep "$1"; mkdir -p "$(dirname "$2")"; printf %s "$3" > "$2"'
        return subprocess.Popen(["sh", "-c", script, "sh", str(after), path, text])

    def _looking_up(self, call):
        def looked_up(path, *arguments, **options):
            if not isinstance(path, int):
                self._look_up(Path(os.fsdecode(path)).absolute())
            return call(path, *arguments, **options)

        return looked_up

    def _listing(self, call):
        def listed(folder="."):
            if not isinstance(folder, int):
                self._look_up(known := Path(folder).absolute())
                self._absent = {path for path in self._absent if path.parent != known}
            return call(folder)

        return listed

    def _look_up(self, path):
        for part in (*reversed(path.parents), path) if path.is_relative_to(self._mount) else ():
            if part not in self._absent and not os.access(part, os.F_OK):
                self._absent.add(part)
            if part in self._absent:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
