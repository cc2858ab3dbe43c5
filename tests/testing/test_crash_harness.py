import asyncio
import fcntl
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, KitaruExecutionError, KitaruUsageError, checkpoint, configure, flow, wait
from kitaru_adk.testing import crash_test, note_call
from tests.support.ledger import Ledger
from tests.support.processes import wait_until


@checkpoint
def charge(amount):
    note_call("card charged")
    return amount


def running(body):
    return lambda folder: flow(body).with_options(exec_id="order").run().get()


def two_charges():
    return charge(1) + charge(2)


def failure_of(scenario, **options):
    with pytest.raises(AssertionError) as caught:
        crash_test(scenario, **options)
    return str(caught.value)


@pytest.mark.costly
def test_a_correct_flow_passes_with_a_real_kill_at_every_point(ledger):
    def scenario(folder):
        ledger.note("began")
        outcome = running(two_charges)(folder)
        ledger.note("ended")
        return outcome

    report = crash_test(scenario)
    assert report.outcome == 3
    assert report.calls == {"checkpoint charge()": 2, "card charged": 2}
    assert report.points["before commit"] == report.points["after commit"] >= 6
    assert report.points["start of checkpoint charge()"] == report.points["after note_call('card charged')"] == 2
    assert ledger.counts["began"] - ledger.counts["ended"] == report.kills == report.crash_points


@pytest.mark.thorough
def test_repeated_trials_kill_several_times_and_follow_the_seed():
    first, second = (crash_test(running(lambda: charge(1)), sample=2, repeated=4, seed=7) for _ in range(2))
    assert first == second
    assert first.kills > first.crash_points + first.repeated_trials


@pytest.mark.thorough
def test_a_sample_has_one_point_from_each_stretch_of_the_run_and_none_twice(ledger):
    def scenario(folder):
        ledger.note(folder.parent.name)
        return running(lambda: charge(1))(folder)

    def tried(**options):
        ledger.clear()
        report = crash_test(scenario, **options)
        points = sorted(int(name.removeprefix("point-")) for name in ledger.counts if name.startswith("point-"))
        assert report.crash_points == report.kills == len(points)
        return points

    every = tried()
    assert tried(sample=1000) == every
    samples = [tried(sample=2, seed=seed) for seed in (0, 1)]
    assert all(early <= len(every) // 2 < late for early, late in samples)
    assert samples[0] != samples[1]


@pytest.mark.thorough
async def test_parallel_and_nested_calls_in_doubt_may_repeat():
    @checkpoint
    async def ship(parcel):
        note_call("label printed")
        await asyncio.sleep(0.002 * parcel)
        return charge(parcel)

    @flow
    async def order():
        return await asyncio.gather(ship(1), ship(2))

    async def scenario(folder):
        return (await order.with_options(exec_id="order").run_async()).get()

    assert crash_test(scenario, repeated=3).outcome == [1, 2]


@pytest.mark.thorough
def test_a_scenario_may_answer_waits_and_choose_its_store():
    @flow
    def order():
        return charge(wait(name="amount", schema=int))

    def scenario(folder):
        chosen = order.with_options(exec_id="order", store=folder / "own.db")
        if chosen.run().status == "waiting":
            KitaruClient(folder / "own.db").executions.input("order", wait="amount", value=5)
        return chosen.run().get()

    assert crash_test(scenario).outcome == 5


@pytest.mark.costly
def test_a_flow_that_fails_may_repeat_the_call_that_failed_it():
    @checkpoint
    def decline():
        raise ValueError("declined")

    def scenario(folder):
        with pytest.raises(KitaruExecutionError) as caught:
            running(lambda: decline())(folder)
        return "declined" in str(caught.value)

    assert crash_test(scenario).outcome is True


@pytest.mark.costly
def test_an_effect_in_the_flow_body_is_caught():
    def order():
        note_call("email sent")
        return charge(1)

    message = failure_of(running(order))
    assert "After a kill at crash point 3 (after note_call('email sent'))" in message
    assert "email sent ran 2 times instead of 1, with 0 in doubt" in message


@pytest.mark.costly
def test_a_repeat_does_not_make_up_for_another_call_that_is_lost():
    @checkpoint
    def ship(parcel):
        Ledger().note(parcel)

    def order():
        ship("first")
        if Ledger().counts["first"] == 1:
            ship("second")

    assert "checkpoint ship() ran for 1 separate calls instead of 2" in failure_of(running(order))


@pytest.mark.costly
def test_a_flow_without_a_chosen_id_is_caught():
    message = failure_of(lambda folder: flow(two_charges).run().get())
    assert "card charged ran 3 times instead of 2, with 0 in doubt" in message


@pytest.mark.costly
def test_a_call_that_a_recovery_leaves_out_is_caught():
    def order():
        if Ledger().note("attempt") == 1:
            charge(1)

    assert "checkpoint charge() ran 0 times instead of 1" in failure_of(running(order))


@pytest.mark.costly
def test_a_result_that_changes_on_recovery_is_caught():
    message = failure_of(running(lambda: {"attempts": [Ledger().note("attempt")], "total": charge(1)}))
    assert "crash point 3 (before commit)" in message
    assert "outcome['attempts'][0] is 2 instead of 1" in message


def test_a_random_result_is_not_blamed_on_a_crash():
    assert "Two uninterrupted runs differ" in failure_of(running(lambda: uuid.uuid4()))


@pytest.mark.costly
def test_a_divergence_is_reported_with_its_crash_point_and_its_files(tmp_path):
    message = failure_of(running(lambda: charge(os.getpid()) and None), folder=tmp_path / "kept")
    assert "After a kill at crash point 4 (after commit)" in message  # the one that records the call's start
    assert "KitaruDivergenceError" in message
    kept = Path(message.rpartition("Its files are in ")[2].removesuffix("."))
    assert KitaruClient(kept / "work/.kitaru/store.db").executions.get("order").status == "failed"


@pytest.mark.costly
def test_the_callers_store_is_left_alone(store, tmp_path):
    configure(store=tmp_path / "configured.db")
    crash_test(running(lambda: 1))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.costly
def test_a_hung_trial_shows_where_it_stands_and_leaves_no_process(tmp_path):
    def stuck_here(folder):
        lock = (tmp_path / "lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "600"], pass_fds=[lock.fileno()])
        time.sleep(600)

    def is_unlocked():
        with (tmp_path / "lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def deep_down(folder, levels=90):
        return deep_down(folder, levels - 1) if levels else stuck_here(folder)

    message = failure_of(deep_down, timeout=1)
    assert "did not finish within 1 s" in message
    assert "in stuck_here" in message
    wait_until(is_unlocked, timeout=5)


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (lambda folder: 1 / 0, "ZeroDivisionError"),
        (lambda folder: os._exit(3), "ended by itself, with status 3"),
        (lambda folder: lambda: None, "Return plain data"),
    ],
)
def test_a_broken_scenario_is_reported(scenario, expected):
    message = failure_of(scenario)
    assert message.startswith("The uninterrupted run failed")
    assert expected in message


@pytest.mark.parametrize(
    ("scenario", "options", "expected"),
    [
        (lambda folder: 1, {}, "committed nothing"),
        (3, {}, "needs a function"),
        (running(two_charges), {"repeated": -1}, "repeated must be"),
        (running(two_charges), {"sample": 0}, "sample must be"),
        (running(two_charges), {"sample": 0.5}, "sample must be"),
        (running(two_charges), {"timeout": 0}, "timeout must be"),
    ],
)
def test_what_cannot_be_tested_is_refused(scenario, options, expected):
    with pytest.raises(KitaruUsageError, match=expected):
        crash_test(scenario, **options)


@pytest.mark.costly
def test_the_harness_does_not_load_adk():
    code = "import sys; from kitaru_adk.testing import crash_test, note_call; note_call('x'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "kitaru_adk.testing.harness" in loaded
    assert not [name for name in loaded if name.startswith(("google.adk", "google.genai"))]


@pytest.mark.costly
def test_a_second_actor_comes_after_each_kill_and_its_lost_write_is_reported(ledger):
    def stamped():
        Path("owner").write_text("first")  # plain code, so each attempt sets it back
        return charge(1)

    def meanwhile(folder):
        ledger.note("second actor")
        charge_too = flow(two_charges).run().get()
        return lambda: ledger.note(f"checked {charge_too}")

    report = crash_test(running(stamped), sample=2, meanwhile=meanwhile)
    assert ledger.counts == {"second actor": report.kills, "checked 3": report.kills}

    def suspicious(folder):
        Path("owner").write_text("second")

        def check():
            assert Path("owner").read_text() == "second", "the write was lost"

        return check

    assert "the write was lost" in failure_of(running(stamped), sample=2, meanwhile=suspicious)
