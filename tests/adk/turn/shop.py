"""A clerk agent that obeys its message: "add tea, pay now" calls `add(item="tea")`, then `pay(item="now")`."""

import asyncio
from decimal import Decimal
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.artifacts import InMemoryArtifactService
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.genai import types

from kitaru_adk import ADKRunRequest, KitaruADKRunner, final_output_preview, flow
from kitaru_adk.testing import ScriptedModel, call, comparable_session
from tests.support.processes import die
from tests.support.services import session_service


def obey(request):
    said = [(n, c.parts[0].text) for n, c in enumerate(request.contents) if c.role == "user" and c.parts[0].text]
    position, text = said[-1]
    results = [
        p.function_response.response for c in request.contents[position:] for p in c.parts if p.function_response
    ]
    orders = [order.split() for order in text.split(", ") if " " in order]
    if len(results) < len(orders):
        tool, item = orders[len(results)]
        return call(tool, item=item)
    return f"turn {len(said)}: {results}"


def ask(message, session_id="s", **fields):
    return ADKRunRequest(user_id="u", session_id=session_id, message=message, **fields)


def text(result):
    return final_output_preview(result.final_output)


def statuses(result):
    return [(record.name, record.status) for record in result.calls]


def once(name):
    """True the first time, in any process."""
    marker = Path(f"{name}.marker")
    is_first = not marker.exists()
    marker.touch()
    return is_first


def die_once():
    if once("died"):
        die()


def fail_once():
    if once("failed"):
        raise ConnectionError("the line dropped")


class Shop:
    """`hooks` maps a ledger line, such as "add tea" or "model#2" for the second, to what happens as that call runs."""

    def __init__(self, ledger, service="memory", strategy="calls", *, artifacts=None, hooks=None, **options):
        self.ledger, self.service, self.hooks = ledger, service, hooks or {}
        self.model = ScriptedModel(obey, model="model", on_call=lambda request: self.note("model"))
        self.agent = LlmAgent(name="clerk", model=self.model, instruction="Serve.", tools=self._tools())
        self.runner = Runner(
            app_name="shop",
            agent=self.agent,
            session_service=session_service(service),
            artifact_service=artifacts or InMemoryArtifactService(),
        )
        self.sessions = self.runner.session_service
        self.durable = KitaruADKRunner(self.runner, checkpoint_strategy=strategy, **options)

        @flow(name="visit")
        async def visit(*messages, state=None):
            results = [await self.durable.run(ask(message, initial_state=state)) for message in messages]
            await self.hook("end")
            return results

        self.visit = visit

    async def note(self, name):
        if self.ledger is not None:
            await self.hook(f"{name}#{self.ledger.note(name)}")
            await self.hook(name)

    async def hook(self, name):
        if name in self.hooks and asyncio.iscoroutine(outcome := self.hooks[name]()):
            await outcome

    def _tools(self):
        async def add(item: str, tool_context):
            await self.note(f"add {item}")
            tool_context.state["cart"] = [*tool_context.state.get("cart", []), item]
            return {"added": item}

        async def price(item: str, tool_context):
            await self.note(f"price {item}")
            tool_context.state["price"] = (item, Decimal("2.50"))
            return {"price": 2.5}

        async def like(item: str, tool_context):
            await self.note(f"like {item}")
            tool_context.state.update({"user:likes": item, "app:trend": item})
            return {"liked": item}

        async def save(item: str, tool_context):
            await self.note(f"save {item}")
            part = types.Part.from_bytes(data=b"\xff" + item.encode(), mime_type="application/pdf")
            version = await tool_context.save_artifact("bill.pdf", part)
            await self.hook(f"saved {item}")
            return {"version": version}

        async def pay(item: str):
            await self.note(f"pay {item}")
            return {"paid": item}

        async def refund(item: str):
            await self.note(f"refund {item}")
            return {"refunded": item}

        return [add, price, like, save, pay, FunctionTool(refund, require_confirmation=True)]

    def run(self, *messages, exec_id="x", **arguments):
        return self.visit.with_options(exec_id=exec_id).run(*messages, **arguments).get()

    def replay(self, exec_id="x", **options):
        """The results of a replay that runs whatever has changed, unasked."""
        return self.visit.replay(exec_id, live=True, **options).get()

    def plain(self, *messages, state=None):
        """The session that ADK alone makes of these messages."""

        async def turns():
            await self.sessions.create_session(app_name="shop", user_id="u", session_id="plain", state=state)
            for message in messages:
                content = types.Content(role="user", parts=[types.Part(text=message)])
                async for _ in self.runner.run_async(user_id="u", session_id="plain", new_message=content):
                    pass

        asyncio.run(turns())
        return self.comparable("plain")

    def fetch(self, session_id="s"):
        return self.sessions.get_session(app_name="shop", user_id="u", session_id=session_id)

    def session(self, session_id="s"):
        return asyncio.run(self.fetch(session_id))

    def comparable(self, session_id="s"):
        return comparable_session(self.session(session_id))

    def session_ids(self):
        return sorted(found.id for found in asyncio.run(self.sessions.list_sessions(app_name="shop")).sessions)

    def said(self, session_id="s"):
        return [event.content.parts[0].text for event in self.session(session_id).events if event.author == "user"]

    def bills(self, session_id="s"):
        """The bytes of each version of the bill."""

        async def load(service, **place):
            versions = await service.list_versions(**place)
            return [(await service.load_artifact(**place, version=n)).inline_data.data[1:] for n in versions]

        place = {"app_name": "shop", "user_id": "u", "session_id": session_id, "filename": "bill.pdf"}
        return asyncio.run(load(self.runner.artifact_service, **place))
