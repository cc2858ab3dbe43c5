import contextlib

import pytest

from kitaru_adk import ADKRunRequest, KitaruADKRunner
from tests.adk.handoffs.desk import IDS, agent, runner_of, workflow


@pytest.fixture(scope="package", autouse=True)
def warm_adk(tmp_path_factory):
    """ADK imports much of itself on first use, which each forked process would otherwise do again."""
    with contextlib.chdir(tmp_path_factory.mktemp("warm")):
        KitaruADKRunner(runner_of(workflow(agent()))).run_sync(ADKRunRequest(**IDS, message="Hello"))
