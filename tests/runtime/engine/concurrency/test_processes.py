"""A flow's child process cannot write to the flow's execution, so a checkpoint there is refused."""

import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from kitaru_adk import KitaruContextError, checkpoint, flow
from tests.runtime.steps import failure_of
from tests.support.ledger import Ledger

FORK = multiprocessing.get_context("fork")


@checkpoint
def charge(number):
    return Ledger().note(str(number))


def exit_with_7_if_refused():
    try:
        charge(1)
    except KitaruContextError:
        os._exit(7)
    os._exit(0)


def own_flow(number):
    return flow(name="own")(lambda: charge(number)).run().get()


@pytest.fixture(params=[functools.partial(ProcessPoolExecutor, mp_context=FORK), FORK.Pool], ids=["executor", "pool"])
def make_pool(request):
    return request.param


def test_a_checkpoint_in_a_process_pool_is_refused_with_the_fix(make_pool, ledger):
    @flow
    def job():
        with make_pool(1) as pool:
            return list(pool.map(charge, [1]))

    cause = failure_of(job.run).__cause__
    assert isinstance(cause, KitaruContextError)
    assert "Use a ThreadPoolExecutor" in str(cause)
    assert ledger.calls == []


def test_a_pool_from_before_the_flow_refuses_only_the_flows_checkpoints(make_pool, ledger):
    with make_pool(1) as pool:
        list(pool.map(charge, [1]))
        assert "child process" in str(failure_of(flow(name="job")(lambda: list(pool.map(charge, [2]))).run))
        list(pool.map(charge, [3]))
    assert ledger.calls == ["1", "3"]


def test_plain_functions_and_whole_flows_may_run_in_a_flows_processes(make_pool):
    @flow
    def job():
        with make_pool(1) as pool:
            return list(pool.map(abs, [-1, 2])), list(pool.map(own_flow, [5]))

    assert job.run().get() == ([1, 2], [1])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_checkpoint_in_a_process_is_refused(method, request, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(request.config.rootpath), *sys.path])

    @flow
    def job():
        process = multiprocessing.get_context(method).Process(target=exit_with_7_if_refused)
        process.start()
        process.join()
        return process.exitcode

    assert job.run().get() == 7


def test_a_checkpoint_after_a_bare_fork_is_refused():
    @flow
    def job():
        if (pid := os.fork()) == 0:
            exit_with_7_if_refused()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert job.run().get() == 7
