"""A real Tracekit signer with a folder, a HOME and a socket of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Signer:
    folder: Path

    @property
    def socket(self):
        return str(self.folder / "signer.sock")

    @property
    def config(self):
        return str(self.folder / "signer.yaml")


@contextlib.contextmanager
def running_signer(policy, **settings):
    # Not under pytest's folder, whose path is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="tracekit-") as name:
        signer = Signer(Path(name))
        (policy_file := signer.folder / "policy.json").write_text(json.dumps(policy))
        config = {"data_dir": f"{name}/data", "socket": signer.socket, "policy": str(policy_file), **settings}
        Path(signer.config).write_text(json.dumps(config))
        command = [sys.executable, "-m", "tracekit", "signer", "serve", "--config", signer.config]
        env = {"HOME": name, "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
        with subprocess.Popen(command, env=env, cwd=name, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert "serving" in process.stdout.readline()
                yield signer
            finally:
                process.kill()
