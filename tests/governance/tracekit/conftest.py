import contextlib
import io
import json
import zipfile
from pathlib import Path

import pytest
from tracekit import cli
from tracekit.sdk.client import Client, RunHandle

from tests.support.processes import wait_until
from tests.support.tracekit import running_signer

POLICY = {
    "deny": [{"id": "NO-WIPE", "tool": "wipe", "pattern": "^", "reason": "never"}],
    "ask": [{"id": "ASK-WIRE", "tool": "wire", "pattern": "^", "reason": "a person decides"}],
}


class Runs:
    """Tracekit's runs, in the order that any process opened them."""

    def __init__(self, signer):
        self.signer, self._file = signer, Path("runs.jsonl").resolve()

    def open(self):
        run = Client(self.signer.socket).run(agent="bank")
        with self._file.open("a") as file:
            print(json.dumps(run.registered), file=file)
        return run

    def stories(self):
        """What each run's bundle says, once Tracekit has reconciled and verified it."""
        with contextlib.closing(Client(self.signer.socket)) as client:
            runs = [RunHandle(client, json.loads(line)) for line in self._file.read_text().splitlines()]
            for run in runs:
                run.close()
            return [_story(self._verified(run)) for run in runs]

    def _verified(self, run):
        config = ["--config", self.signer.config]
        wait_until(lambda: "run.final" in json.dumps(run.call("read")))
        with contextlib.redirect_stdout(io.StringIO()) as report:
            assert cli.main(["export", "--v2", "--run", run.run_id, "-o", "run.tkb", *config]) == 0
            assert cli.main(["signer", "trust", "-o", "trust.json", *config]) == 0
            assert cli.main(["verify", "run.tkb", "--trust", "trust.json"]) == 0, report.getvalue()
        with zipfile.ZipFile("run.tkb") as bundle:
            [name] = [name for name in bundle.namelist() if name.startswith("runs/")]
            return [json.loads(line)["event"] for line in bundle.read(name).splitlines()]


def _story(records):
    story, tools = [], {}
    for kind, data in ((record["type"], record["data"]) for record in records):
        if kind == "model.exchange":
            story.append(" ".join(["model", *(use["name"] for use in data.get("tool_uses", ()))]))
        elif kind == "policy.decision":
            tools[data["tool_use_id"]] = data["tool"]
            story.append(f"{data['decision']} {data['tool']}")
        elif kind == "tool.result":
            story.append(f"{'ok' if data['ok'] else 'error'} {tools[data['tool_use_id']]}")
        elif kind.startswith(("reconcile.", "capture.")):
            story.append(data.get("kind", kind))
    return story


@pytest.fixture(scope="module")
def signer():
    with running_signer(POLICY, grace_s=0, approvals={"self_approval": "allow"}) as signer:
        yield signer


@pytest.fixture
def runs(signer, monkeypatch):
    monkeypatch.setenv("HOME", str(signer.folder))
    return Runs(signer)
