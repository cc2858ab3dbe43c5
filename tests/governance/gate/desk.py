"""A governed refund desk, and what its evidence says."""

import asyncio
import json
import tempfile
import zipfile
from pathlib import Path

from google.adk.apps import App
from google.genai import types

from kitaru_adk import ADKRunRequest, KitaruADKRunner, final_output_preview, flow
from kitaru_adk.governance import Governance
from kitaru_adk.governance.approvals import Approvals
from kitaru_adk.governance.evidence import Evidence, verify
from kitaru_adk.store import open_store
from kitaru_adk.testing import call
from tests.adk.shapes.conversations import WHO, make_runner
from tests.adk.shapes.parts import agent, effect
from tests.adk.shapes.tools import echo

DENY_ALL = {"id": "never", "tool": "*", "action": "deny", "reason": "No."}
ANY_MODEL = {"id": "watch", "model": "*", "when": "prompt == 'hush'", "action": "deny"}
ASK = {"id": "big", "tool": "refund", "when": "args.amount > 100", "action": "ask", "reason": "That is a lot."}


def policy(*rules, **settings):
    path = Path("policy.yaml")
    path.write_text(json.dumps({"rules": list(rules), **settings}))
    return path


def governed(root, *rules, plugins=(), settings=None, **options):
    app = root if isinstance(root, App) else App(name="shop", root_agent=root)
    app.plugins += [*plugins, Governance(policy(*rules, **settings or {}), **options)]
    return app


def refund(amount: int) -> dict:
    effect(f"refund {amount}")
    return {"refunded": amount}


def clerk(*amounts, tool=refund, **options):
    return agent("clerk", [*(call("refund", amount=amount) for amount in amounts), echo], tools=[tool], **options)


async def say(runner, message="go"):
    """One turn on a plain runner."""
    runner = make_runner(runner) if isinstance(runner, App) else runner
    content = types.Content(role="user", parts=[types.Part(text=message) if isinstance(message, str) else message])
    return [event async for event in runner.run_async(new_message=content, **WHO)]


def last_words(events):
    return events[-1].content.parts[0].text


def desk(make_app, **options):
    """A flow of one turn, under the id "x"."""

    @flow(name="desk")
    async def turn():
        result = await KitaruADKRunner(make_runner(make_app()), **options).run(ADKRunRequest(message="go", **WHO))
        return final_output_preview(result.final_output)

    return turn.with_options(exec_id="x")


def approvals():
    return Approvals(open_store())


async def pending(count=1):
    async with asyncio.timeout(10):
        while len(found := approvals().list()) < count:
            await asyncio.sleep(0.005)
    return found


def answer(is_approved, **details):
    [approval] = approvals().list()
    return approvals().answer(approval.approval_id, is_approved, by="ops", **details)


def evidence(run_id=None, *, allow_open=False):
    """The fields of each record of a bundle that has verified."""
    with tempfile.TemporaryDirectory() as folder:
        bundle, keys, archive = Path(folder, "run.zip"), Path(folder, "keys.json"), Evidence()
        archive.export(run_id, to=bundle)
        archive.pin_key(keys)
        verify(bundle, trust=keys, allow_open=allow_open)
        with zipfile.ZipFile(bundle) as members:
            return list(map(json.loads, members.read("records.jsonl").splitlines()))


def story(run_id=None, call="tool", **options):
    """Each record about a tool or a model, or about an approval, in two words."""
    return [
        f"{record['kind']} {record.get('verdict') or record['status']}"
        for record in evidence(run_id, **options)
        if record.get("call", "tool" if record["kind"] == "approval" else None) == call
    ]
