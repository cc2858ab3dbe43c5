"""Keys survive an upgrade of ADK. `nox -s upgrade` runs `record` on the lowest ADK, then `check` on the newest.

Each agent shape is recorded twice under each strategy: to its end, and killed as its last call starts.
"""

import collections
import contextlib
import itertools
import logging
import os
import sys
import warnings
from pathlib import Path

from kitaru_adk import KitaruClient
from tests.adk.shapes import parts
from tests.adk.shapes.conversations import EXEC_ID, as_flow, in_a_flow, in_process
from tests.adk.shapes.table import SHAPES
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, die
from tests.support.services import STRATEGIES


@contextlib.contextmanager
def inside(folder):
    Path(folder).mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        yield


def until_the_last_call(shape, strategy):
    parts.note_call = lambda name: Ledger().counts == shape.calls and die()
    return in_a_flow(shape, "sqlite", strategy)


def record(shape, strategy):
    with inside("whole"):
        in_process(in_a_flow, shape, "sqlite", strategy)
    with inside("killed"):
        assert in_process(until_the_last_call, shape, strategy) == KILLED


def check(shape, strategy):
    def replay():
        replayed = as_flow(shape, "sqlite", strategy).replay(EXEC_ID, live=True)
        calls = KitaruClient().executions.get(replayed.exec_id).checkpoints
        return [f"{call.name}: {call.reason}" for call in calls if call.reason and not call.reused]

    with inside("whole"):
        Ledger().clear()
        reasons = in_process(replay)
        assert Ledger().counts == collections.Counter(shape.failing if strategy == "calls" else ()), reasons
    with inside("killed"):
        in_doubt = [call for call in KitaruClient().executions.get(EXEC_ID).checkpoints if call.status == "in_doubt"]
        Ledger().clear()
        in_process(in_a_flow, shape, "sqlite", strategy)
        assert Ledger().calls
        assert strategy == "runner_call" or len(Ledger().calls) < len(in_doubt), Ledger().calls


def main(step, folder):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ["GOOGLE_API_USE_CLIENT_CERTIFICATE"] = "false"  # or ADK's MCP client looks for Google's credentials
    os.environ.pop("KITARU_ADK_STORE", None)
    failures = 0
    for name, strategy in itertools.product(SHAPES, STRATEGIES):
        with inside(Path(folder, f"{name}-{strategy}")):
            try:
                {"record": record, "check": check}[step](SHAPES[name], strategy)
            except AssertionError as error:
                failures += 1
                print(f"{name} under {strategy}: {error}", flush=True)
    print(f"{step}: {len(SHAPES)} shapes under {len(STRATEGIES)} strategies, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
