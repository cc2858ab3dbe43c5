"""Choosing the cases, scores, noise, cost, and going on after an interruption."""

import asyncio
import itertools
from pathlib import Path

import pytest

from kitaru_adk import KitaruContextError, KitaruStateError, KitaruUsageError, backtest, flow
from kitaru_adk.backtests import intervals
from kitaru_adk.testing import call
from tests.backtests.support import USUAL, Support, look, only, outcomes, pay, steps, this_turn
from tests.support.processes import KILLED, die, in_child

REWORDED = steps(look, pay, "Done!")


def job(body):
    return flow(body, name="job")


def test_cases_are_chosen_by_time_tag_count_and_sample(client):
    same = job(lambda: 1)
    for number in range(6):
        same.with_options(exec_id=f"e{number}", tags=["odd"] * (number % 2)).run()
    same.replay("e0")

    def ids(**choice):
        return list(outcomes(backtest(same, **choice)))

    assert ids(since="7d") == ["e5", "e4", "e3", "e2", "e1", "e0"]
    assert ids(until=client.executions.get("e2").started_at, tags=["odd"]) == ["e1"]
    assert ids(limit=2) == ["e5", "e4"]
    assert ids(executions=["e1", client.executions.get("e4"), "e1"]) == ["e1", "e4"]
    assert len(drawn := ids(sample=0.5)) == 3
    assert ids(sample=3) == drawn
    with pytest.raises(KitaruStateError, match="no execution of flow 'job' that matches"):
        ids(until="7d")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"repeats": 0}, "repeats must be"),
        ({"concurrency": "8"}, "concurrency must be"),
        ({"sample": 1.5}, "sample must be"),
        ({"limit": 0}, "limit must be"),
        ({"since": "soon"}, "since"),
        ({"executions": []}, "one or more ids"),
        ({"executions": ["x"], "since": "7d"}, "cannot choose them too"),
        ({"executions": ["missing.kitaru.gz"]}, "cannot be read"),
        ({"max_cost_usd": float("nan")}, "max_cost_usd must be"),
        ({"stubs": {"refund": 1}}, "stubs must map"),
        ({"stubs": {"refund": print}, "live": ["refund"]}, "in both"),
        ({"model": "no-such-model"}, "cannot call the model"),
        ({"scorers": [len, len]}, "Two scorers"),
        ({"workdir": "store.db"}, "cannot keep its progress"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    (same := job(lambda: 1)).with_options(exec_id="x").run()
    with pytest.raises(KitaruUsageError, match=message):
        backtest(same, **arguments)


def test_it_takes_only_a_flow_and_not_inside_one():
    with pytest.raises(KitaruUsageError, match="takes a @flow"):
        backtest(print)
    with pytest.raises(Exception, match="inside a flow") as raised:
        job(lambda: backtest(print)).run()
    assert isinstance(raised.value.__cause__, KitaruContextError)


def test_one_cases_error_harms_no_other():
    for name in ("exits", "fine", "raises"):
        job(lambda name: 1).with_options(exec_id=name).run(name)
    job(lambda other: 1).with_options(exec_id="unfit").run(1)

    def body(name):
        if name == "exits":
            raise SystemExit(3)
        return 1 // (name == "fine")

    report = backtest(job(body))
    assert outcomes(report) == {"unfit": "failed", "raises": "failed", "fine": "same", "exits": "failed"}


async def test_cases_overlap_also_under_a_running_loop():
    support, barrier = Support(), asyncio.Barrier(3)
    support.change(steps("Done."), "Help.")
    await asyncio.to_thread(support.record, *"ABC")

    async def together(request):
        await asyncio.wait_for(barrier.wait(), 20)
        return "Done!"

    assert backtest(support.change(together), concurrency=3).counts["new_wording"] == 3


def test_scorers_see_both_sides_and_check_holds_them_to_a_bound():
    def as_short(case):
        return len(case.after.replies[-1]) <= len(case.before.replies[-1])

    async def calls(case):
        return len(case.after.tool_calls)

    def broken(case):
        return "yes"

    changed = (
        Support().record("A", "B").change(steps(look, pay, lambda words: "Done!" if words == "A" else "All done."))
    )
    report = backtest(changed, scorers=[as_short, calls, broken])
    assert [case.scores for case in report.cases] == [{"as_short": False, "calls": 2}, {"as_short": True, "calls": 2}]
    assert str(report.scores["as_short"]) == "50% (9% to 91%)"
    report.check(min_score={"as_short": 0.5})
    for criteria, message in [
        ({"min_score": {"as_short": 0.6}}, "below 0.6"),
        ({"min_score": {"broken": 0}}, "broken failed on 2 cases"),
        ({"fail_on": ["new_wording"]}, "2 of 2 cases: new_wording"),
    ]:
        with pytest.raises(AssertionError, match=message):
            report.check(**criteria)
    with pytest.raises(KitaruUsageError, match="no outcome 'new'"):
        report.check(["new"])


@pytest.mark.thorough
def test_adks_evaluators_score_and_a_judge_counts_as_spent(ledger):
    from google.adk.evaluation.eval_metrics import EvalMetric, JudgeModelOptions, LlmAsAJudgeCriterion
    from google.adk.evaluation.final_response_match_v2 import FinalResponseMatchV2Evaluator
    from google.adk.evaluation.trajectory_evaluator import TrajectoryEvaluator

    support = Support().record("A", "B")
    changed = support.change(lambda request: (USUAL if this_turn(request)[0] == "A" else steps("No."))(request))
    criterion = LlmAsAJudgeCriterion(threshold=0.5, judge_model_options=JudgeModelOptions(num_samples=1))
    judge = FinalResponseMatchV2Evaluator(EvalMetric(metric_name="match", threshold=0.5, criterion=criterion))
    judge._judge_model = support.model(lambda request: '{"is_the_agent_response_valid": "valid"}')
    report = backtest(changed, scorers={"path": TrajectoryEvaluator(threshold=1), "judge": judge})
    assert [case.scores for case in report.cases] == [{"path": 0, "judge": 1}, {"path": 1, "judge": 1}]
    assert ledger.counts["model"] == 6
    assert report.spent.total_tokens > report.after.usage.total_tokens


def test_repeats_and_a_control_tell_a_change_from_noise(ledger):
    support, flips = Support(), itertools.cycle([True, False])
    support.change(steps(look, "Done."), "Help.")
    support.record("A", "B")

    def policy(request):
        if "Help more." in request.config.system_instruction:
            return "No."
        return steps(look, lambda words: "Done." if next(flips) else "Done!")(request)

    report = backtest(support.change(policy), repeats=2, control=True, concurrency=1)
    assert [(case.outcomes, case.control) for case in report.cases] == [
        (["new_calls"] * 2, ["same", "new_wording"])
    ] * 2
    assert (report.control["new_wording"].value, report.beyond_noise.value) == (0.5, 1)
    assert report.counts["new_calls"] == 2
    assert ledger.counts == {"model": 12}
    assert "The old agent again" in str(report)


def test_intervals_match_published_values():
    wilson = intervals.share([1] * 81 + [0] * 182)  # Newcombe 1998, example (a)
    assert (wilson.low, wilson.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    apart = intervals.difference([1] * 56 + [0] * 14, [1] * 48 + [0] * 32)
    assert (apart.low, apart.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert intervals.mean([1, 3] * 5).high == pytest.approx(2 + 2.262 / 3, abs=1e-3)


def test_the_budget_stops_it_and_a_larger_one_goes_on_without_paying_again(ledger):
    changed = Support().record(*"ABC").change(REWORDED)
    price = backtest(changed, limit=1).spent.cost_usd
    ledger.clear()
    report = backtest(changed, max_cost_usd=price * 1.01, concurrency=1)
    assert [(case.outcome, case.was_run) for case in report.cases] == [("new_wording", True), *[("stopped", False)] * 2]
    assert ledger.counts["model"] == 4
    with pytest.raises(AssertionError, match="2 cases were not run"):
        report.check(["failed"])
    assert backtest(changed, max_cost_usd=5).counts["new_wording"] == 3
    assert ledger.counts["model"] == 9


def test_an_unknown_model_has_no_price_and_no_budget_is_taken_as_kept(ledger):
    changed = Support(model="home-made").record("A").change(REWORDED)
    report = backtest(changed)
    assert (report.before.usage.cost_usd, report.after.usage.cost_usd, report.spent.cost_usd) == (None, None, None)
    assert "no price" in str(report)
    assert "'home-made' has no price" in only(backtest(changed, max_cost_usd=5)).reason
    assert ledger.counts["model"] == 4


@pytest.mark.parametrize("strategy", ["calls", "runner_call"])
def test_a_killed_backtest_goes_on_without_paying_or_acting_again(ledger, progress_folder, strategy):
    def last(words):
        if words == "A" and not Path("died").exists():
            Path("died").touch()
            die()
        return "Done!"

    changed = Support(strategy).record("A", "B").change(steps(look, lambda words: call("escalate", order=words), last))

    def run():
        return backtest(changed, since="7d", live=["escalate"], concurrency=1).counts["new_calls"]

    assert in_child(run) == KILLED
    assert (run(), ledger.counts) == (2, {"model": 7, "escalate": 2})
    assert list(progress_folder.glob("*/*")) == []
