import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner

from kitaru_adk import (
    ADKRunRequest,
    KitaruADKRunner,
    KitaruClient,
    KitaruDivergenceError,
    KitaruExecutionError,
    KitaruStateError,
    KitaruTimeoutError,
    KitaruUsageError,
    checkpoint,
    flow,
    gather,
    probes,
    sleep,
    wait,
)
from kitaru_adk.runtime import Host, Launcher
from kitaru_adk.runtime.engine.scope import outside_scopes
from kitaru_adk.store import attempts, open_store
from kitaru_adk.testing import ScriptedModel
from tests.runtime.children.family import (
    break_bank,
    charge,
    children_of,
    pay,
    pay_all,
    pay_if_approved,
    pay_one_by_one,
    work_off,
)
from tests.support.processes import KILLED, die, in_child

pytestmark = pytest.mark.both_stores


def test_every_attempt_finds_the_same_child(mode, executions, ledger):
    @mode.flow
    async def order():
        child = await pay.run_async(5) if mode.is_async else pay.run(5)
        wait(name="ship")
        return child.exec_id, child.get(), pay.run(5).get()

    handle = order.run()
    executions.input(handle.exec_id, wait="ship", value=True)
    result = handle.wait(10)

    first, second = children_of(handle.exec_id)
    assert result == (first.exec_id, 50, 50) and first.exec_id != second.exec_id
    assert ledger.calls == ["charge 5"] * 2


def test_a_parent_is_woken_once_when_its_last_child_ends(executions, ledger):
    handle = pay_all.run([1, 2, 3])
    *others, last = children_of(handle.exec_id)
    for child in others:
        executions.resume(child.exec_id)
    assert (handle.status, executions.get(handle.exec_id).wake_at) == ("waiting", None)

    executions.resume(last.exec_id)
    assert handle.wait(10) == [10, 20, 30] and ledger.counts["parent"] == 2


def test_a_child_that_ends_just_as_its_parent_parks_wakes_it(executions, monkeypatch):
    end = attempts.Attempts.end

    def end_after_the_children(self, lease, batch, ending):
        for child in children_of(lease.exec_id) if ending.children else ():
            executions.resume(child.exec_id)
        return end(self, lease, batch, ending)

    monkeypatch.setattr(attempts.Attempts, "end", end_after_the_children)
    assert pay_all.run([1, 2]).get() == [10, 20]


def test_children_are_matched_by_their_arguments_and_not_by_order(ledger):
    numbers = [1, 2, 3]

    @flow
    def unordered():
        handles = {n: pay.submit(n) for n in numbers}
        return gather(*(handles[n] for n in sorted(handles)))

    @flow
    async def concurrent():
        async def one(n):
            await asyncio.sleep(0.01 * numbers.index(n))
            return await pay.submit(n).wait_async()

        return await asyncio.gather(one(1), one(2), one(3))

    handles = [unordered.run(), concurrent.run()]
    numbers.reverse()
    work_off()

    assert [handle.get() for handle in handles] == [[10, 20, 30]] * 2
    assert set(ledger.counts.values()) == {2}


def test_a_parent_whose_branches_each_wait_for_a_child_is_woken_once(executions, ledger):
    @flow
    async def branching():
        ledger.note("parent")
        return await asyncio.gather(*[pay.submit(n).wait_async() for n in (1, 2, 3)])

    handle = branching.run()
    for child in children_of(handle.exec_id):
        assert executions.get(handle.exec_id).wake_at is None
        executions.resume(child.exec_id)
    assert handle.wait(10) == [10, 20, 30] and ledger.counts["parent"] == 2


def test_a_status_that_was_read_stays_what_it_was(executions):
    @flow
    def watch():
        child = pay.submit(1)
        before = child.status
        repr(child)
        child.get()
        return before, child.status

    handle = watch.run()
    work_off()
    assert handle.get() == ("queued", "completed")
    assert [call.name for call in executions.get(handle.exec_id).checkpoints] == [
        "pay",
        "pay.status",
        "pay.get",
        "pay.status",
    ]


def test_a_timeout_is_an_outcome_that_later_attempts_get_too(executions):
    @flow
    def impatient():
        child = pay.with_options(exec_id="slow").submit(1)
        try:
            first = child.wait(timeout=0.05)
        except KitaruTimeoutError:
            first = "late"
        wait(name="go")
        return first, child.get()

    handle = impatient.run()
    while executions.resume(handle.exec_id).pending_wait is None:
        pass
    executions.resume("slow")
    executions.input(handle.exec_id, wait="go", value=True)
    assert handle.wait(10) == ("late", 10)


@pytest.mark.parametrize("how", ["wait", "resume"])
def test_with_no_worker_a_parent_carries_on_the_child_that_got_its_answer(how, executions):
    @flow
    def middle():
        return pay_if_approved.with_options(exec_id="inner").run(4).get()

    @flow
    def outer():
        return middle.run().get()

    handle = outer.run()
    assert handle.status == "waiting"
    executions.input("inner", wait="approve", value=True)
    assert (handle.wait(10) if how == "wait" else executions.resume(handle.exec_id).result) == 40


@pytest.mark.parametrize("parent", [pay_all, pay_one_by_one])
def test_only_a_retry_of_the_parent_retries_a_failed_child(parent, executions, ledger):
    def settled(step):
        with contextlib.suppress(KitaruExecutionError):
            step()
        work_off()
        return executions.get("p")

    break_bank(2, 3)
    failed = settled(lambda: parent.with_options(exec_id="p").run([1, 2, 3]))
    assert "ConnectionError: the bank refused 2" in failed.failure.message and ledger.counts["charge 2"] == 1

    assert settled(lambda: executions.retry("p")).status == "failed" and ledger.counts["charge 2"] == 2
    break_bank()
    assert settled(lambda: executions.retry("p")).result == [10, 20, 30]
    assert (ledger.counts["charge 1"], ledger.counts["charge 2"], len(children_of("p"))) == (1, 3, 3)


def test_a_failure_that_the_parent_handled_stays_handled(executions, ledger):
    @flow
    def tolerant():
        one, two = gather(pay.submit(1), pay.with_options(exec_id="two").submit(2), return_exceptions=True)
        wait(name="go")
        return one, two.exec_id, type(two.__cause__).__name__

    break_bank(2)
    handle = tolerant.run()
    work_off()
    break_bank()
    executions.retry("two")
    executions.input(handle.exec_id, wait="go", value=True)
    assert handle.wait(10) == (10, "two", "ConnectionError")


def test_raising_a_gathered_error_makes_a_retry_run_that_child(executions):
    @flow
    def strict():
        [result] = gather(pay.submit(2), return_exceptions=True)
        if isinstance(result, Exception):
            raise result
        return result

    break_bank(2)
    handle = strict.run()
    work_off()
    break_bank()
    executions.retry(handle.exec_id)
    work_off()
    assert handle.get() == 20


def test_cancelling_a_parent_cancels_its_unfinished_descendants(executions, ledger):
    @flow
    def top():
        pay.run(7)
        pay_if_approved.with_options(exec_id="asking").run(8)
        return pay_all.with_options(exec_id="middle").run([1, 2]).get()

    handle = top.run()
    executions.cancel(handle.exec_id)
    work_off()

    family = children_of(handle.exec_id) + children_of("middle")
    assert [child.status for child in family] == ["completed", *["cancelled"] * 4]
    assert executions.pending_waits("asking") == [] and ledger.calls == ["charge 7", "parent"]


@pytest.mark.parametrize("child_id", [None, "chosen"])
def test_a_parent_that_is_cancelled_as_it_submits_leaves_no_child_to_run(child_id, executions, ledger):
    def cancel_once(point):
        if point == "after commit":
            probes.observer = None
            executions.cancel("p")

    @flow
    def racing():
        probes.observer = cancel_once
        for n in range(5):
            pay.with_options(exec_id=child_id).submit(n)
        ledger.note("went on")

    assert racing.with_options(exec_id="p").run().status == "cancelled"
    work_off()
    assert ledger.calls == []


def test_cancelling_a_child_wakes_its_parent_with_the_error(executions):
    handle = pay_all.run([1])
    executions.cancel(children_of(handle.exec_id)[0].exec_id)
    with pytest.raises(KitaruExecutionError, match="was cancelled"):
        handle.wait(10)


def test_a_child_that_nobody_waits_for_outlives_its_parent(executions):
    @flow
    def fire():
        return pay.submit(3).exec_id

    child_id = fire.run().get()
    work_off()
    assert executions.get(child_id).result == 30


def test_a_child_inside_a_checkpoint_is_found_again_and_run_there(ledger):
    @checkpoint(retries=1)
    def step():
        child = pay.submit(1)
        if ledger.note("step") == 1:
            with pytest.raises(KitaruStateError, match="cannot park"):
                child.get()
            raise OSError
        return child.wait()

    assert flow(name="holder")(lambda: step()).run().get() == 10
    assert ledger.counts["charge 1"] == 1


def test_children_can_be_run_from_threads(ledger):
    @flow
    def pooled():
        with ThreadPoolExecutor(3) as pool:
            results = list(pool.map(lambda n: pay.run(n).get(), [1, 2, 3]))
        sleep(0)
        return results

    assert pooled.run().get() == [10, 20, 30] and len(ledger.calls) == 3


@pytest.mark.costly
@pytest.mark.thorough(but=1)
def test_other_arguments_on_a_resume_start_no_second_child(executions, ledger):
    amounts = [2, 1]

    @flow
    def fickle():
        pay.run(amounts.pop())
        wait(name="go")

    handle = fickle.run()
    with pytest.raises(KitaruDivergenceError, match="n=1 and is now called with n=2"):
        executions.resume(handle.exec_id)
    assert ledger.calls == ["charge 1"]


def test_a_chosen_id_that_is_taken_gives_that_execution(ledger):
    @flow
    def borrow(n):
        return pay.with_options(exec_id="shared").run(n).get()

    assert [borrow.run(1).get(), borrow.run(1).get()] == [10, 10] and ledger.calls == ["charge 1"]
    with pytest.raises(KitaruExecutionError, match="another value for 'n'"):
        borrow.run(2)


def test_an_execution_that_started_flows_before_that_was_recorded_goes_on(executions, ledger):
    surroundings = [contextlib.nullcontext, contextlib.nullcontext, outside_scopes]

    @flow
    def old():
        with surroundings.pop()():  # the first attempt records what format 1 did: nothing
            paid = pay.with_options(exec_id="chosen").run(1).get() + pay.run(2).get()
        return charge(paid), wait(name="first"), wait(name="second")

    handle = old.run()
    for name in ("first", "second"):
        executions.input(handle.exec_id, wait=name, value=True)
        executions.resume(handle.exec_id)
    assert handle.get() == (300, True, True) and ledger.counts == {"charge 1": 1, "charge 2": 2, "charge 30": 1}


def test_a_flow_can_stream_its_child():
    agent = Agent(name="writer", model=ScriptedModel(["Done."]))

    @flow
    async def write():
        runner = KitaruADKRunner(InMemoryRunner(agent=agent))
        await runner.run(ADKRunRequest(user_id="u", session_id="s", message="Write."))

    @flow
    async def listen():
        heard = [event.content.parts[0].text async for event in write.stream()]
        wait(name="go", expires_in=0, default=None)
        return heard

    handle = listen.run()
    assert handle.get()[-1] == "Done." and len(children_of(handle.exec_id)) == 1


def test_a_leaving_worker_hands_a_parent_back_with_the_child_that_it_runs(executions, ledger):
    host = Host("worker")

    @flow
    def two_charges():
        charge(1)
        host.leaving.set()
        return charge(2)

    parent = flow(name="leaver")(lambda: two_charges.run().get())
    handle = parent.submit()
    launcher = Launcher(parent._definition, open_store(), host=host)
    parent._definition.run(launcher.resume(executions.get(handle.exec_id)._record))
    assert [each.status for each in executions.list()] == ["queued", "queued"]
    assert executions.resume(handle.exec_id).result == 20 and ledger.calls == ["charge 1", "charge 2"]


@pytest.mark.sqlite
def test_a_child_goes_to_its_parents_store_unless_it_names_another(tmp_path, ledger):
    @flow
    def roaming():
        results = pay.run(1).get(), pay.with_options(store=tmp_path / "other.db").run(2).get()
        wait(name="go")
        return results

    handle = roaming.with_options(store=tmp_path / "own.db").run()
    KitaruClient(tmp_path / "own.db").executions.input(handle.exec_id, wait="go", value=True)

    assert handle.wait(10) == (10, 20) and ledger.calls == ["charge 1", "charge 2"]
    assert [len(KitaruClient(tmp_path / name).executions.list()) for name in ("own.db", "other.db")] == [2, 1]


@pytest.mark.sqlite
def test_gather_outside_a_flow_waits_and_says_what_it_takes():
    break_bank(2)
    handles = [pay.submit(1), pay.submit(2)]
    work_off()
    one, two = gather(*handles, return_exceptions=True)
    assert (one, two.exec_id, gather()) == (10, handles[1].exec_id, [])
    with pytest.raises(KitaruExecutionError, match="refused 2"):
        gather(*handles)
    with pytest.raises(KitaruUsageError, match=r"gather\(\*handles\)"):
        gather(handles)
    with pytest.raises(KitaruExecutionError, match="its own children"):
        flow(name="nosy")(lambda: gather(*handles)).run()


@pytest.mark.both_stores(on_request=True)
@pytest.mark.thorough
def test_a_kill_after_any_commit_repeats_no_child_and_loses_no_wake(executions, ledger):
    @flow
    def mixed(n):
        return [pay.run(n).get(), *gather(pay.submit(n + 1)), charge(n + 2)]

    def killed_after(commits):
        left = iter(range(commits))
        probes.observer = lambda point: point == "after commit" and next(left, None) is None and die()
        mixed.with_options(exec_id=f"p{commits}").run(3 * commits)
        work_off()

    commits = 0
    while in_child(killed_after, commits) == KILLED:
        work_off()
        assert executions.get(f"p{commits}").result == [30 * commits + more for more in (0, 10, 20)]
        assert len(children_of(f"p{commits}")) == 2
        commits += 1
    assert commits > 15 and set(ledger.counts.values()) == {1}
