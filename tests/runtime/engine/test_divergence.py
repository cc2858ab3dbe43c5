import pytest

from kitaru_adk import KitaruDivergenceError, KitaruUsageError, checkpoint, flow, wait
from tests.runtime.steps import answer, failure_of, tries
from tests.support.processes import KILLED, die, in_child

pytestmark = pytest.mark.both_stores


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_changed_argument_is_refused_by_name_before_anything_runs(mode, executions, ledger):
    references = ["9f2c"]

    @mode.checkpoint
    async def charge(amount, reference):
        ledger.note(reference)

    @mode.flow(retries=tries(3))
    async def job():
        try:
            await charge(5, references[-1])
        except Exception:
            ledger.note("handled")
        return wait()

    job.with_options(exec_id="job").run()
    history = executions.get("job").checkpoints
    references.append("41d0")
    with pytest.raises(KitaruDivergenceError) as caught:
        answer(executions, "job", "yes")
    assert "charge() finished with reference='9f2c' and is now called with reference='41d0'" in str(caught.value)
    assert "kitaru-adk executions replay job" in str(caught.value)
    assert (executions.get("job").status, executions.get("job").checkpoints) == ("failed", history)
    references.pop()
    assert executions.retry("job").result == "yes"
    assert ledger.calls == ["9f2c"]


def test_a_finished_call_never_runs_again_whatever_became_of_its_code(mode, executions, ledger):
    @mode.checkpoint(name="step", version=1)
    async def old(order):
        return ledger.note("old")

    @mode.checkpoint(name="step", version=2)
    async def new(order, express=False):
        return ledger.note("new")

    @mode.checkpoint
    async def added():
        return ledger.note("added")

    @mode.flow
    async def job():
        return await old("A"), wait()

    exec_id = job.run().exec_id

    @mode.flow(name="job")
    async def edited():
        return await added(), await new(order="A"), wait()

    assert answer(executions, exec_id, "yes").result == (1, 1, "yes")
    assert ledger.calls == ["old", "added"]


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_a_call_in_doubt_is_not_passed_over(mode, executions, ledger):
    @mode.checkpoint
    async def charge(reference):
        ledger.note("charge")
        die()

    @mode.flow
    async def job():
        return await charge(len(ledger.calls))

    assert in_child(job.with_options(exec_id="job").run) == KILLED
    with pytest.raises(KitaruDivergenceError, match="started with reference=0 and is now called with reference=1"):
        executions.resume("job")
    assert ledger.calls == ["charge"]


@pytest.mark.costly
def test_a_failed_call_with_a_finished_one_inside_is_not_passed_over(executions, ledger):
    refund = checkpoint(name="refund")(lambda: ledger.note("refund"))
    handle = checkpoint(name="handle")(lambda note: refund() / 0)
    exec_id = failure_of(flow(name="job")(lambda: handle(len(ledger.calls))).run).exec_id
    with pytest.raises(KitaruDivergenceError, match="started with note=0"):
        executions.retry(exec_id)
    assert ledger.calls == ["refund"]


def test_a_failed_call_may_be_retried_with_other_arguments(executions):
    divisors = [0]
    divide = checkpoint(name="divide")(lambda divisor: 1 / divisor)
    exec_id = failure_of(flow(name="job")(lambda: divide(divisors[-1])).run).exec_id
    divisors.append(2)
    assert executions.retry(exec_id).result == 0.5


def test_a_flow_that_no_longer_takes_its_inputs_leaves_the_execution_as_it_was(executions):
    exec_id = failure_of(flow(name="job")(lambda order: 1 / 0).run, "A").exec_id
    before = executions.get(exec_id)
    flow(name="job")(lambda customer: None)
    with pytest.raises(KitaruUsageError, match="no argument 'order'"):
        executions.retry(exec_id)
    assert executions.get(exec_id) == before
