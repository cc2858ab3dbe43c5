"""What a product is put through. Each course yields how the outcome differs from plain ADK's without a fault."""

import asyncio
import importlib
from collections import Counter

from tests.peers.scenarios import FAULT, callbacks, stored_sessions
from tests.peers.turns import summary
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, Child


class Failed(Exception):
    """The product raised an error."""


def outcome_of(work):
    callbacks.clear()
    try:
        return asyncio.run(work()) | {"callbacks": len(callbacks), "calls": Ledger().counts}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def in_process(work):
    outcome = Child(outcome_of, work).result(timeout=180)
    if outcome != KILLED and "error" in outcome:
        raise Failed(outcome["error"])
    return outcome


def step(product, name, scenario):
    """A product is imported only in a new process, since it starts threads and patches ADK."""
    return in_process(lambda: getattr(importlib.import_module(f"tests.peers.on_{product}"), name)(scenario))


def with_fault(product, name, scenario):
    FAULT.touch()
    outcome = step(product, name, scenario)
    assert not FAULT.exists(), f"{product} never met the fault of {scenario.name}"
    return outcome


def kill_and_recover(product, scenario, plain):
    if (outcome := with_fault(product, "start", scenario)) == KILLED:
        if scenario.is_persistent:
            seen = in_process(lambda: summary(stored_sessions()))
            yield f"{len(seen['messages'])} messages readable after the kill"
        outcome = step(product, "recover", scenario)
    yield from differences(outcome, plain)


def kill_and_send_again(product, scenario, plain):
    """A user who got no answer sends a new message, before anyone has asked for the first turn to go on."""
    with_fault(product, "start", scenario)
    yield from call_differences(step(product, "send_again", scenario), plain)


def kill_the_server(product, scenario, plain):
    """The agent is served by ADK's FastAPI app. After the kill that starts again, and no client comes."""
    with_fault(product, "serve", scenario)
    yield from differences(step(product, "serve", scenario), plain)


def change_the_prompt(product, scenario, plain):
    """A finished turn is run again from its start with another instruction, by the product's own means."""
    step(product, "start", scenario)
    scenario.instruction, before = "Sell, politely.", scenario.instruction
    try:
        yield from call_differences(step(product, "replay", scenario), plain)
    finally:
        scenario.instruction = before


def call_differences(outcome, plain):
    for name, count in plain["calls"].items():
        if outcome["calls"][name] != count:
            yield f"{name} ran {outcome['calls'][name]} times, not {count}"


def differences(outcome, plain):
    yield from call_differences(outcome, plain)
    if outcome["state"] != plain["state"]:
        yield f"state is {outcome['state']}, not {plain['state']}"
    if outcome["messages"] != plain["messages"]:
        has, wants = Counter(outcome["messages"]), Counter(plain["messages"])
        yield f"session has extra {[*(has - wants).elements()]} and lacks {[*(wants - has).elements()]}"
    if plain["callbacks"]:
        yield f"{outcome['callbacks']} callbacks after the kill"
