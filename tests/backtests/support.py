"""A support agent whose model does what its `policy` says, and whose tools write to the ledger."""

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.runners import Runner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, flow
from kitaru_adk.testing import ScriptedModel, call
from tests.support.ledger import Ledger
from tests.support.services import session_service

PRICED = "gemini-2.5-flash"


def this_turn(request):
    """The user's last words, and the names of the tools that have answered since."""
    start = max(n for n, each in enumerate(request.contents) if each.role == "user" and each.parts[0].text)
    later = [part for content in request.contents[start:] for part in content.parts]
    return later[0].text, [part.function_response.name for part in later if part.function_response]


def steps(*replies):
    """A policy that takes these steps in each turn. One may be a function of the user's words."""

    def policy(request):
        words, answered = this_turn(request)
        reply = replies[len(answered)]
        return reply(words) if callable(reply) else reply

    return policy


def look(words):
    return call("look_up", order=words)


def pay(words):
    return call("refund", order=words, reason="broken")


USUAL = steps(look, pay, "Done.")


def look_up(order: str, tool_context):
    Ledger().note("look_up")
    tool_context.state["order"] = order
    return {"order": order, "total": 40}


def refund(order: str, reason: str):
    Ledger().note("refund")
    return {"refunded": order}


def escalate(order: str):
    Ledger().note("escalate")
    return {"ticket": 1}


class Support:
    def __init__(self, strategy="calls", service="memory", *, tools=(), plugins=(), model=PRICED, **options):
        self.requests = []
        self.model_name = model
        self.agent = LlmAgent(
            name="clerk", model=self.model(USUAL), instruction="Help.", tools=list(tools or (look_up, refund, escalate))
        )
        app = App(name="shop", root_agent=self.agent, plugins=list(plugins))
        self.runner = Runner(app=app, session_service=session_service(service))
        self.durable = KitaruADKRunner(self.runner, checkpoint_strategy=strategy, **options)

        @flow(name="support")
        async def support(*messages, state=None):
            return [await self.say(message, messages[0], state) for message in messages]

        self.flow = support

    def model(self, policy, name=None):
        def note(request):
            Ledger().note("model")
            self.requests.append(request)

        return ScriptedModel(policy, model=name or self.model_name, on_call=note)

    async def say(self, message, session_id="s", state=None):
        request = ADKRunRequest(user_id="u", session_id=session_id, message=message, initial_state=state)
        return await self.durable.run(request)

    def record(self, *orders):
        """An execution for each order, which is its id too."""
        for order in orders:
            self.flow.with_options(exec_id=order).run(order)
        Ledger().clear()
        return self

    def change(self, policy=USUAL, instruction="Help more."):
        self.agent.instruction = instruction
        self.agent.model = self.model(policy)
        self.requests.clear()
        return self.flow


def outcomes(report):
    return {case.exec_id: case.outcome for case in report.cases}


def only(report):
    [case] = report.cases
    return case
