"""`nox -s peers`. Prints how each product's run with a fault differs from plain ADK's run without one."""

import asyncio
import contextlib
import importlib
import logging
import os
import tempfile
import warnings
from collections import Counter
from importlib.metadata import version

import click
from google.adk.runners import Runner

from tests.peers.scenarios import FAULT, SCENARIOS, callbacks, stored_sessions
from tests.peers.turns import APP, summary, turn
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, Child
from tests.support.temporal import Temporal

PRODUCTS = {
    "kitaru_adk": ["kitaru-adk"],
    "dbos": ["dbos", "dbos-google-adk"],
    "temporal": ["temporalio", "temporalio-google-adk"],
    "adk": ["google-adk"],
}


def outcome_of(work):
    callbacks.clear()
    try:
        return asyncio.run(work()) | {"callbacks": len(callbacks), "calls": Ledger().counts}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def in_process(work):
    """Products are imported only there, since they start threads and patch ADK."""
    return Child(outcome_of, work).result(timeout=180)


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory(prefix="peers-") as folder, contextlib.chdir(folder):
        yield


@new_folder()
def plain_run(scenario):
    """In this process, so that the others find loaded what ADK loads lazily."""
    return outcome_of(lambda: turn(Runner(app_name=APP, agent=scenario.agent(), session_service=scenario.sessions())))


@new_folder()
def findings(product, scenario, plain):
    def module():
        return importlib.import_module(f"tests.peers.on_{product}")

    FAULT.touch()
    found = []
    outcome = in_process(lambda: module().start(scenario))
    if outcome == KILLED:
        if scenario.is_persistent:
            seen = in_process(lambda: summary(stored_sessions()))
            found.append(f"{len(seen['messages'])} messages readable after the kill")
        outcome = in_process(lambda: module().recover(scenario))
    if "error" in outcome:
        return [outcome["error"]]
    assert not FAULT.exists(), f"{product} never met the fault of {scenario.name}"
    return [*differences(outcome, plain), *found]


def differences(outcome, plain):
    for name, count in plain["calls"].items():
        if outcome["calls"][name] != count:
            yield f"{name} ran {outcome['calls'][name]} times, not {count}"
    if outcome["state"] != plain["state"]:
        yield f"state is {outcome['state']}, not {plain['state']}"
    if outcome["messages"] != plain["messages"]:
        has, wants = Counter(outcome["messages"]), Counter(plain["messages"])
        yield f"session has extra {[*(has - wants).elements()]} and lacks {[*(wants - has).elements()]}"
    if plain["callbacks"]:
        yield f"{outcome['callbacks']} callbacks after the kill"


@click.command()
@click.argument("products", nargs=-1, type=click.Choice(list(PRODUCTS)))
def main(products):
    """Run every scenario on all products, or on those named."""
    products = products or PRODUCTS
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    click.echo(", ".join(f"{package} {version(package)}" for product in products for package in PRODUCTS[product]))
    with contextlib.ExitStack() as stack:
        if "temporal" in products:
            os.environ["TEMPORAL_VERSION_CHECK_DISABLED"] = "1"
            server = Temporal()
            stack.callback(server.remove)
            os.environ["TEMPORAL_ADDRESS"] = server.address
        for scenario in SCENARIOS.values():
            click.echo(scenario.name)
            plain = plain_run(scenario)
            for product in products:
                click.echo(f"  {product:<12}{'; '.join(findings(product, scenario, plain))}")


if __name__ == "__main__":
    main()
