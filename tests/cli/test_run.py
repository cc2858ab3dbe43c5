import importlib
import json
import logging
import os
import pty
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.cli.terminal import cli, executions
from tests.examples.scripts import EXAMPLES
from tests.support.processes import KILLED

PRELUDE = """
import os
from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool
from kitaru_adk.testing import ScriptedModel, call, last_tool_result
from tests.support.ledger import Ledger
from tests.support.processes import die

def note(name):
    return Ledger().note(name)  # a relative path

def agent(steps, *tools, instruction="Help."):
    model = ScriptedModel(steps, on_call=lambda request: note("model"))
    return LlmAgent(name="clerk", model=model, instruction=instruction, tools=list(tools))

def tell(request):
    return str(last_tool_result(request))

def pay(amount: int):
    note("pay")
    return {"paid": amount}
"""
PAYS = "root_agent = agent([call('pay', amount=5), tell], pay)"
ASKS = "root_agent = agent([call('pay', amount=5), tell], FunctionTool(pay, require_confirmation=True))"
ANSWERS_ITS_ENV = """
    import helper
    def answer(request):
        if note(helper.NAME) == 1:
            die()
        return f"{helper.NAME} {os.environ.get('ONLY_FIRST')}"
    root_agent = agent([answer])
"""


@pytest.fixture(scope="module", autouse=True)
def adk_is_loaded():
    """Each command is a fork of this process, and would otherwise import ADK anew. The flow itself stays unloaded."""
    for module in ("cli.utils.agent_loader", "cli.utils.service_factory", "sessions.sqlite_session_service", "runners"):
        importlib.import_module(f"google.adk.{module}")
    importlib.import_module("kitaru_adk.adk")


def folder(code, name="shop", **files):
    path = Path(name).resolve()
    path.mkdir(parents=True, exist_ok=True)
    (path / "agent.py").write_text(PRELUDE + textwrap.dedent(code))
    shutil.rmtree(path / "__pycache__", ignore_errors=True)
    for file, text in files.items():
        (path / file).write_text(textwrap.dedent(text))
    return path


def elsewhere():
    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")
    logging.root.handlers.clear()  # pytest's, which would swallow what ADK logs


def on_terminal(typed, *words):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed.encode())

    def attach():
        sys.stdin = os.fdopen(terminal)

    try:
        return cli(*words, prepare=attach)
    finally:
        os.close(keyboard)
        os.close(terminal)


def session_ids(path):
    database = sqlite3.connect(path / ".adk/session.db")
    try:
        return database.execute("select app_name, user_id, id from sessions").fetchall()
    finally:
        database.close()


@pytest.mark.costly
def test_the_example_folder_parks_and_the_command_shown_finishes_it_from_another_folder(monkeypatch):
    monkeypatch.delenv("REFUND_AGENT_MODEL", raising=False)
    shutil.copytree(EXAMPLES / "refund_agent", "refund_agent", ignore=shutil.ignore_patterns(".*"))
    parked = cli("run", "refund_agent/", "Please refund order A-17")
    assert (parked.code, parked.err) == (0, "")
    assert 'Approve issue_refund(amount=40, order_id="A-17")?' in parked.out
    words = shlex.split(parked.out.splitlines()[-1])[1:]
    done = subprocess.run(
        [sys.executable, "-m", "kitaru_adk", *words], cwd="refund_agent", capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "I have refunded $40 for order A-17." in done.stdout


def test_the_output_is_the_final_text_and_a_chosen_id_runs_once(ledger):
    words = ("run", folder(PAYS), "go", "--exec-id", "job")
    assert cli(*words).out == "{'paid': 5}\n"
    again = cli(*words, "-o", "json", prepare=elsewhere).json
    assert (again["command"], again["item"]["result"]) == ("run", "{'paid': 5}")
    assert ledger.counts == {"model": 2, "pay": 1}


def test_get_shows_the_time_and_tokens_of_each_model_call(client):
    cli("run", folder(PAYS), "go", "--exec-id", "job")
    execution, out = client.executions.get("job"), executions("get", "job").out
    rows = [line for line in out.splitlines() if re.search(r"scripted +model +completed +[\d.]+ ?m?s", line)]
    tokens = [int(re.search(r"(\d+) tokens", row)[1]) for row in rows]
    assert len(tokens) == 2
    assert sum(tokens) == execution.usage.total_tokens > 0


def test_an_app_keeps_its_session_where_adk_run_does_and_loads_its_services():
    code = """
        from google.adk.apps import App
        app = App(name="till", root_agent=agent(["first", "second \\x1b[2J"]))
    """
    path = folder(code, **{"services.py": "open('services were loaded', 'w').close()"})
    said = [cli("run", path, "hi", "--user-id", "u", "--session-id", "s").out for _ in range(2)]
    assert said == ["first\n", "second \\x1b[2J\n"]
    assert session_ids(path) == [("till", "u", "s")]
    assert Path("services were loaded").exists()


def test_a_yaml_folder_runs():
    Path("shop").mkdir()
    Path("shop/parts.py").write_text(PRELUDE + "model = ScriptedModel([call('pay', amount=7), tell])")
    Path("shop/root_agent.yaml").write_text(
        "name: clerk\ninstruction: Help.\nmodel_code: {name: shop.parts.model}\ntools: [{name: shop.parts.pay}]\n"
    )
    assert cli("run", "shop", "go").out == "{'paid': 7}\n"


@pytest.mark.parametrize(("typed", "paid"), [("maybe\ny\n", 1), ("n\n", 0)])
def test_a_terminal_is_asked_to_confirm(ledger, typed, paid):
    run = on_terminal(typed, "run", folder(ASKS), "go")
    assert "Approve pay(amount=5)? [y/n]" in run.err
    assert "executions input" not in run.err
    assert (run.code, "paid" in run.out, ledger.counts["pay"], ledger.counts["model"]) == (0, paid, paid, 2)


def test_the_end_of_a_terminals_input_leaves_the_execution_waiting(ledger):
    run = on_terminal("\x04", "run", folder(ASKS), "go", "-o", "json")
    assert (run.code, run.json["item"]["status"], ledger.counts["pay"]) == (0, "waiting", 0)


def test_a_workflow_asks_the_terminal_for_input_and_its_output_is_the_result():
    code = """
        from google.adk.events import RequestInput
        from google.adk.workflow import Workflow
        def ask(node_input):
            yield RequestInput(message="How many?", response_schema=int)
        def double(node_input):
            return {"doubled": node_input * 2}
        root_agent = Workflow(name="count", edges=[("START", ask, double)])
    """
    run = on_terminal("21\n", "run", folder(code), "go")
    assert "How many?" in run.err
    assert run.out == '{"doubled": 42}\n'


def test_neither_a_credential_nor_dot_env_reaches_the_store(tmp_path):
    code = """
        from fastapi.openapi.models import APIKey
        from google.adk.auth import AuthConfig
        config = AuthConfig(auth_scheme=APIKey(**{"in": "header", "name": "key"}), credential_key="crm")
        def fetch(tool_context):
            if (credential := tool_context.get_auth_response(config)) is None:
                return tool_context.request_credential(config)
            return {"lengths": [len(credential.api_key), len(os.environ["SHOP_TOKEN"])]}
        root_agent = agent([call("fetch"), tell], fetch)
    """
    path = folder(code, **{".env": "SHOP_TOKEN=from-dot-env\nKITARU_ADK_KEY=unknown-to-other-commands"})
    parked = cli("run", path, "go", "--exec-id", "job")
    assert "fetch needs a credential" in parked.out
    assert parked.err.count("KITARU_ADK_KEY is ignored") == 1
    assert executions("input", "job", "--value", '"typed-secret!"').code == 0
    assert "{'lengths': [13, 12]}" in executions("resume", "job", prepare=elsewhere).out
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*") if file.is_file())
    assert b"lengths" in stored
    assert b"from-dot-env" not in stored and b"typed-secret" not in stored


def test_a_kill_is_resumed_and_a_failure_retried_from_another_folder(ledger):
    code = """
        def ship():
            tries = note("ship")
            if tries == 1:
                die()
            if tries == 2:
                raise ConnectionError("no van")
            return {"shipped": True}
        root_agent = agent([call("pay", amount=5), call("ship"), tell], pay, ship)
    """
    assert cli("run", folder(code), "go", "--exec-id", "job").code == KILLED
    failed = executions("resume", "job", prepare=elsewhere)
    assert (failed.code, "no van" in failed.out, "Traceback" in failed.err) == (1, True, False)
    assert "{'shipped': True}" in executions("retry", "job", prepare=elsewhere).out
    assert ledger.counts == {"model": 3, "pay": 1, "ship": 3}


def test_a_replay_runs_only_what_an_edit_changed(ledger):
    cli("run", folder(PAYS), "go", "--exec-id", "job")
    ledger.clear()
    assert executions("replay", "job", prepare=elsewhere).code == 0
    assert ledger.counts == {}
    folder(PAYS.replace("], pay)", "], pay, instruction='Be brief.')"))
    assert "instruction changed" in executions("replay", "job", prepare=elsewhere).out
    assert ledger.counts == {"model": 2}


def test_a_moved_folder_with_an_edited_tool_is_replayed_from_that_tool(ledger):
    cli("run", folder(PAYS), "go", "--exec-id", "job")
    ledger.clear()
    Path("new").mkdir()
    moved = Path("shop").rename("new/shop").resolve()
    assert "There is no agent folder at" in executions("replay", "job").out
    (moved / "agent.py").write_text((moved / "agent.py").read_text().replace('"paid"', '"has paid"'))
    replay = executions("replay", "job", "--flow-overrides", json.dumps({"folder": str(moved)}), "--at", "pay")
    assert "{'has paid': 5}" in replay.out
    assert ledger.counts == {"pay": 1, "model": 1}


def test_recovering_two_folders_of_one_name_gives_each_its_own_modules_and_env(client):
    for name, env in (("first", "ONLY_FIRST=yes"), ("second", "")):
        path = folder(ANSWERS_ITS_ENV, f"{name}/shop", **{"helper.py": f"NAME = {name!r}", ".env": env})
        assert cli("run", path, "go", "--exec-id", name).code == KILLED
    assert executions("recover").code == 0
    assert [client.executions.get(name).result for name in ("first", "second")] == ["first yes", "second None"]


def test_a_model_that_refuses_fails_the_run():
    code = """
        from google.adk.models import LlmResponse
        root_agent = agent([LlmResponse(error_code="SAFETY", error_message="Blocked.")])
    """
    run = cli("run", folder(code), "go", "-o", "json")
    assert run.code == 1
    assert "SAFETY" in run.json["error"]["message"]


def test_an_mcp_server_is_closed_when_the_execution_parks_and_when_it_ends():
    code = """
        import sys
        from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
        from mcp import StdioServerParameters
        class Noted(McpToolset):
            async def close(self):
                await super().close()
                note("closed")
        server = StdioServerParameters(command=sys.executable, args=["shop/server.py"])
        tools = Noted(connection_params=StdioConnectionParams(server_params=server), require_confirmation=True)
        root_agent = agent([call("ping"), tell], tools)
    """
    server = """
        import json, os, sys
        print(os.getpid(), file=open("servers", "a"), flush=True)
        for request in map(json.loads, sys.stdin):
            if "id" in request:
                result = {
                    "protocolVersion": request.get("params", {}).get("protocolVersion"),
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "pinger", "version": "1"},
                    "tools": [{"name": "ping", "inputSchema": {"type": "object"}}],
                    "content": [{"type": "text", "text": "pong"}],
                }
                print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
    """
    run = on_terminal("y\n", "run", folder(code, **{"server.py": server}), "go")
    assert (run.code, "pong" in run.out, "Traceback" in run.err) == (0, True, False)
    assert Path("ledger.txt").read_text().split() == ["model", "closed", "model", "closed"]
    for pid in Path("servers").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.parametrize(
    ("code", "words", "cause"),
    [
        (PAYS, ["nowhere", "go"], "does not exist"),
        (PAYS, ["shop", " "], "MESSAGE is blank"),
        (PAYS, ["shop", "go", "--session-id", ""], "--session-id must be"),
        ("", ["shop", "go"], "No root_agent found"),
        ("def (", ["shop", "go"], "SyntaxError"),
        ("import not_installed", ["shop", "go"], "not_installed"),
        ("raise SystemExit(3)", ["shop", "go"], "SystemExit"),
    ],
)
def test_bad_input_gets_a_clear_error_and_starts_nothing(store, code, words, cause):
    folder(code)
    run = cli("run", *words)
    assert (run.code, cause in run.err, "Traceback" in run.err, store.exists()) == (2, True, False, False)


@pytest.mark.costly
def test_help_and_listing_load_no_adk():
    program = """
        import contextlib, sys
        from kitaru_adk.cli import main
        for words in (["--help"], ["run", "--help"], ["executions", "list"]):
            with contextlib.suppress(SystemExit):
                main(words)
        sys.exit("google.adk" in sys.modules)
    """
    run = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert (run.returncode, "AGENT_DIR MESSAGE" in run.stdout) == (0, True)
