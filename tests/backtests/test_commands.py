"""`kitaru-adk backtest` and `executions evalset`, on flows, served apps and agent folders."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from google.adk.apps import App
from google.adk.runners import InMemoryRunner

from kitaru_adk import Durable, backtest
from tests.backtests.support import Support
from tests.cli.terminal import cli, executions
from tests.serving import shop
from tests.support.processes import in_child
from tests.support.services import STRATEGIES

APP = """
from kitaru_adk.testing import call
from tests.backtests.support import Support, look, steps
support = Support().change(steps(look, call("escalate", order="it"), "Passed on."))
def is_polite(case): return "please" in case.after.replies[-1]
def escalate(order): return {}
"""


@pytest.mark.costly
def test_the_command_reports_and_sets_its_exit_code(ledger):
    Support().record("A", "B")
    Path("app.py").write_text(APP)
    run = cli("backtest", "app.py", "--flow", "support", "--since", "7d", "--report", "r.html", "--fail-on", "stopped")
    assert (run.code, Path("r.html").exists()) == (1, True)
    assert "`escalate` is now called in 2 more cases" in run.out
    options = ["--stub", "escalate=app:escalate", "--scorer", "app.py:is_polite", "--execution", "A", "-o", "json"]
    run = cli("backtest", "app.py", *options, "--fail-on", "stopped,failed")
    assert (run.code, run.json["item"]["counts"]["new_calls"]) == (0, 1)
    assert cli("backtest", "app.py", *options, "--min-score", "is_polite=0.5").code == 1
    assert set(ledger.calls) == {"model"}


@pytest.mark.parametrize(
    "words, message",
    [
        (["--fail-on", "worse"], "no outcome 'worse'"),
        (["--min-score", "tone=1"], "no scorer 'tone'"),
        (["--report", "r.pdf"], "ends in .html or .json"),
        (["--report", "nowhere/r.html"], "cannot be written"),
        (["--flow", "other"], "has no flow 'other'"),
        (["--scorer", "app:missing"], "cannot be loaded"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_paid(ledger, words, message):
    Path("app.py").write_text(APP)
    run = cli("backtest", "app.py", *words)
    assert (run.code, ledger.calls) == (2, [])
    assert message in run.err


def serve(runner, *messages):
    async def send():
        await runner.session_service.create_session(app_name="shop", user_id="u", session_id="s")
        events = []
        for message in messages:
            content = shop.text(message) if message else shop.confirmation(shop.requests_in(events)[-1])
            events += [event async for event in runner.run_async(user_id="u", session_id="s", new_message=content)]

    asyncio.run(send())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_served_turns_are_cases(ledger, strategy):
    agent = shop.agent()
    runner = InMemoryRunner(app=App(name="shop", root_agent=agent, plugins=[Durable(checkpoint_strategy=strategy)]))
    serve(runner, "buy tea", "refund tea", None, "refund cups")
    ledger.clear()
    assert (backtest(runner).counts["same"], ledger.calls) == (4, [])
    agent.instruction = "Be kind."
    assert ([case.outcome for case in backtest(runner).cases], set(ledger.calls)) == (["same"] * 4, {"model"})


def test_an_agent_folder_has_its_served_turns_and_those_of_run_tried(ledger):
    folder = shop.write_folder()
    assert cli("run", folder, "buy tea").code == 0
    in_child(
        lambda: serve(InMemoryRunner(app=App(name="shop", root_agent=shop.agent(), plugins=[Durable()])), "buy cups")
    )
    with (folder / "agent.py").open("a") as file:
        file.write("root_agent.instruction = 'Be kind.'\n")
    ledger.clear()
    run = cli("backtest", folder, "--since", "7d", "-o", "json")
    assert (run.json["item"]["counts"]["same"], ledger.counts) == (2, {"model": 6})


@pytest.mark.thorough
def test_an_eval_set_holds_whole_conversations_and_adk_eval_runs_it(ledger):
    from google.adk.evaluation.eval_set import EvalSet

    in_child(
        lambda: serve(
            InMemoryRunner(app=App(name="shop", root_agent=shop.agent(), plugins=[Durable()])), "buy tea", "hello"
        )
    )
    run = executions("evalset", "--flow", "shop", "--since", "7d", "--to", "week.evalset.json")
    assert run.code == 0, run.err
    [case] = EvalSet.model_validate_json(Path("week.evalset.json").read_text()).eval_cases
    assert [turn.user_content.parts[0].text for turn in case.conversation] == ["buy tea", "hello"]
    assert [call.name for call in case.conversation[0].intermediate_data.tool_uses] == ["charge", "ship"]
    folder = shop.write_folder()
    (folder / "__init__.py").write_text("from . import agent\n")
    Path("criteria.json").write_text(json.dumps({"criteria": {"tool_trajectory_avg_score": 1.0}}))
    command = [
        sys.executable,
        "-m",
        "google.adk.cli",
        "eval",
        folder,
        "week.evalset.json",
        "--config_file_path",
        "criteria.json",
    ]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "HOME": os.getcwd()}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert "Tests passed: 1" in done.stdout, done.stdout + done.stderr


def test_an_eval_set_gives_a_conversation_its_earlier_history():
    support = Support().record("A")
    support.flow.run("A")
    run = executions("evalset", "--flow", "support", "--limit", "1", "--to", "a.json")
    assert run.code == 0, run.err
    [case] = json.loads(Path("a.json").read_text())["eval_cases"]
    said = [event["content"]["parts"][0].get("text") for event in case["session_input"]["events"]]
    assert said == ["A", None, None, None, None, "Done."]


def test_an_eval_set_replaces_no_other_file():
    Support().record("A")
    Path("notes.json").write_text("mine")
    assert executions("evalset", "--flow", "support", "--to", "notes.json").code == 2
    assert executions("evalset", "--flow", "support", "--to", "a.json", "-o", "json").json["item"]["turns"] == 1
    assert executions("evalset", "--flow", "nothing", "--to", "b.json").code == 1
    assert (Path("notes.json").read_text(), Path("b.json").exists()) == ("mine", False)
