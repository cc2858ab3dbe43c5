"""Running an example in a real process, in the test's folder, with no terminal."""

import importlib
import logging
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cli.terminal import Run
from tests.support.processes import Child

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = ["refund_flow.py", "google_adk_adapter.py", "google_adk_workflow.py", "research_job.py"]


def without_credentials(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("GOOGLE_", "GEMINI_"))}
    return kept | variables


def run_in_new_python(script, *words, env=None):
    """Exactly as its reader would."""
    command = [sys.executable, EXAMPLES / script, *words]
    done = subprocess.run(
        command, env=env or without_credentials(), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    return Run(done.returncode, done.stdout, done.stderr)


class Forked:
    """As `__main__` in a fork of this process, which spares it the import of ADK."""

    def __init__(self, script, *words, env=None):
        for module in ("google.adk.runners", "google.adk.models.google_llm", "kitaru_adk.adk"):
            importlib.import_module(module)
        self._out, self._err = (Path(tempfile.mkdtemp(dir=".")) / name for name in ("out", "err"))
        self._child = Child(self._main, [str(EXAMPLES / script), *words], env or without_credentials())

    def _main(self, arguments, env):
        sys.stdout, sys.stderr = (path.open("a", buffering=1) for path in (self._out, self._err))
        sys.argv, sys.path[0] = arguments, str(EXAMPLES)
        logging.root.handlers.clear()  # pytest's, which would swallow what the script logs
        os.environ.clear()
        os.environ.update(env)
        try:
            runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as stop:
            return stop.code
        return 0

    def finish(self):
        return Run(self._child.result(), self._out.read_text(), self._err.read_text())


def run(script, *words, env=None):
    return Forked(script, *words, env=env).finish()


def ledger_rows(out):
    """The table that refund_flow.py prints: for each call, its count in each step and in total."""
    rows = out.partition("total\n")[2].partition("\n\n")[0].splitlines()
    return {name: [int(count.replace(".", "0")) for count in counts] for name, *counts in map(str.split, rows)}
