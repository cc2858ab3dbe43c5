"""A real signer process, an agent to govern, and other OS users to run them as."""

import asyncio
import json
import os
import pwd
import signal
import socket
import sys
import zipfile

import pytest
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, flow
from kitaru_adk.cli import main
from kitaru_adk.governance import GatedCall, Governance
from kitaru_adk.governance.authority import DecisionRequest
from kitaru_adk.governance.signer.client import SignerClient
from kitaru_adk.testing import ScriptedModel, call, last_tool_result
from tests.cli.terminal import cli
from tests.support.ledger import Ledger
from tests.support.processes import Child, in_child, wait_until

POLICY = """
rules:
  - {id: huge, tool: refund, when: args.amount > 1000, action: deny, reason: Too much}
  - {id: big, tool: refund, when: args.amount > 100, action: ask, reason: Needs a person}
  - {id: wire, tool: wire, action: ask}
pii: {results: mask}
"""
AGENT, APPROVER = "nobody", "daemon"

needs_other_users = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a process as another OS user")


class Signer:
    def __init__(self, folder):
        self.folder, self.socket, self.store = folder, str(folder / "signer.sock"), folder / "signer.db"
        self.policy, self.log, self.child = folder / "policy.yaml", folder / "signer.log", None
        self.policy.write_text(POLICY)
        self.client = SignerClient(self.socket)

    def words(self, *options):
        return ["signer", "serve", "--socket", self.socket, "--store", self.store, "--policy", self.policy, *options]

    def start(self, *options, prepare=lambda: None):
        def serve():
            sys.stdout = sys.stderr = self.log.open("a", buffering=1)
            prepare()
            try:
                main(list(map(str, self.words(*options))))
            except SystemExit as stop:
                return stop.code

        self.log.write_text("")
        self.child = Child(serve)
        wait_until(lambda: "listening" in self.log.read_text() or "Error" in self.log.read_text())
        assert "Error" not in self.log.read_text(), self.log.read_text()
        return self

    def stop(self, number=signal.SIGTERM):
        child, self.child = self.child, None
        os.kill(child.pid, number)
        return child.result()

    def send(self, line):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.socket)
            connection.sendall(line)
            return json.loads(connection.makefile("rb").readline())

    def approvals(self, *words, **options):
        return cli("approvals", *words, "--signer", self.socket, **options)

    def ask(self, **args):
        return asyncio.run(self.client.decide(decision_request("wire", **args))).approval_id

    def records(self, run_id):
        """Those of a run that has been closed, from its bundle, which must verify."""
        return bundle(self, run_id)[1]


def bundle(signer, run_id):
    path, keys = signer.folder / "bundle.zip", signer.folder / "keys.json"
    for words in (["keys", "--to", keys], ["export", run_id, "--to", path]):
        done = cli("evidence", *words, "--store", signer.store)
        assert done.code == 0, done.err
    verified = cli("evidence", "verify", path, "--trust", keys, "-o", "json")
    assert verified.code == 0, verified.out
    lines = zipfile.ZipFile(path).read("records.jsonl").splitlines()
    return verified.json["item"], [json.loads(line) for line in lines]


def decision_request(tool, /, **args):
    return DecisionRequest(call=GatedCall(kind="tool", name=tool, args=args, run_id="run-1", key="key-1"))


def become(user):
    account = pwd.getpwnam(user)
    os.setgroups([])
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)


def as_user(user, function, *args, **kwargs):
    return in_child(lambda: become(user) or function(*args, **kwargs))


def desk(governance, *amounts, during_refund=lambda: None):
    """A runner whose model refunds each amount, and then says what it read of the last one."""

    def refund(amount: int) -> dict:
        Ledger().note(f"refund {amount}")
        during_refund()
        return {"refunded": amount}

    steps = [*(call("refund", amount=amount) for amount in amounts), lambda r: json.dumps(last_tool_result(r))]
    agent = LlmAgent(name="desk", model=ScriptedModel(steps), tools=[refund])
    return KitaruADKRunner(InMemoryRunner(app=App(name="desk", root_agent=agent, plugins=[governance])))


def turn(runner):
    return runner.run_sync(ADKRunRequest(user_id="u", session_id="s", message="Refund")).final_output.parts[0].text


def refund_flow(amount, **settings):
    @flow(name="refund")
    def refund():
        return turn(desk(Governance(**settings), amount))

    return refund.with_options(exec_id="refund-1")
