"""A headless Chromium, driven through its DevTools pipe. It opens only files, and resolves no host."""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

CHROMIUM = shutil.which("chromium")
FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--remote-debugging-pipe"),
    *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
]
TIMEOUT_SECONDS = 90


@contextmanager
def browser(profile):
    with_pipes = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'  # Chromium reads from 3, and writes to 4
    command = ["sh", "-c", with_pipes, "sh", CHROMIUM, *FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()


class Tab:
    def __init__(self, process):
        self._process = process
        self._unread = b""
        self._session = {}
        self._events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network"):
            self.call(f"{domain}.enable")

    def open(self, file, width, scheme="light"):
        """Returns the addresses that the page asked for, with its own."""
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=844, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setScrollbarsHidden", hidden=True)  # as on a phone
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._events.clear()
        self.call("Page.navigate", url=file.absolute().as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._read())
        return [each["request"]["url"] for each in self._seen("Network.requestWillBeSent")]

    def value_of(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self._read()):
            self._events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _seen(self, method):
        return [event["params"] for event in self._events if event["method"] == method]

    def _read(self):
        pipe = self._process.stdout
        while b"\0" not in self._unread:
            assert select.select([pipe], [], [], TIMEOUT_SECONDS)[0], "Chromium does not answer."
            more = os.read(pipe.fileno(), 2**20)
            assert more, "Chromium has ended."
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
