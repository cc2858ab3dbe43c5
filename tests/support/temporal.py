"""A real Temporal server on free loopback ports."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import wait_until
from tests.support.servers import free_port, require

_HOW = "put `temporal` on the PATH, for one from `micromamba create -p .venv-temporal -c conda-forge temporalio-cli`"


class Temporal:
    def __init__(self):
        self._program = require(shutil.which("temporal"), "Temporal", _HOW)
        self._folder, self._port = Path(tempfile.mkdtemp(prefix="temporal-")), free_port()
        self.address = f"127.0.0.1:{self._port}"
        self.start()

    def start(self):
        """With the workflows that it had when it was stopped."""
        options = ["--headless", "--ip=127.0.0.1", f"--port={self._port}", "--db-filename=db", "--namespace=other"]
        options += ["--sqlite-pragma=journal_mode=wal", "--sqlite-pragma=synchronous=off"]  # only its process dies
        environment = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with (self._folder / "log").open("a") as log:
            command = [self._program, "server", "start-dev", *options]
            self._process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        self.pid = self._process.pid
        try:
            wait_until(self._is_ready, timeout=60)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """As a crash would."""
        self._process.kill()
        self._process.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def ask(self, *words):
        """Through its command line: the SDK's threads must not be started in a process that goes on to fork."""
        command = [self._program, *words, "--address", self.address, "--output", "json"]
        return json.loads(subprocess.run(command, check=True, capture_output=True, timeout=60).stdout or "null")

    def _is_ready(self):
        """An open port is not enough: one that was open has been seen to refuse the next connection."""
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            return bool(self.ask("operator", "namespace", "describe"))
        except subprocess.CalledProcessError:
            return False
