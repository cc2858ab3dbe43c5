"""Running the command line in a process of its own, forked to spare the start of Python."""

import dataclasses
import json
import os
import sys
import tempfile

from kitaru_adk.cli import main
from tests.support.processes import in_child


@dataclasses.dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*words, prepare=lambda: None):
    """An exception that would be a traceback fails the test."""

    def child():
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        sys.stdout, sys.stderr = os.fdopen(1, "w", closefd=False), os.fdopen(2, "w", closefd=False)
        prepare()
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            return stop.code
        finally:
            sys.stdout.flush()

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        code = in_child(child)
        out.seek(0)
        err.seek(0)
        return Run(code, out.read(), err.read())


def executions(*words, **options):
    return cli("executions", *words, **options)
