"""`nox -s peers`. Prints how each product's run with a fault differs from plain ADK's run without one."""

import contextlib
import logging
import os
import tempfile
import warnings
from importlib.metadata import version

import click
from google.adk.runners import Runner

from tests.peers import courses
from tests.peers.scenarios import SCENARIOS
from tests.peers.turns import APP, turn
from tests.support.temporal import Temporal

PRODUCTS = {
    "kitaru_adk": ["kitaru-adk"],
    "dbos": ["dbos", "dbos-google-adk"],
    "temporal": ["temporalio", "temporalio-google-adk"],
    "adk": ["google-adk"],
}


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory(prefix="peers-") as folder, contextlib.chdir(folder):
        yield


@new_folder()
def plain_run(scenario):
    """In this process, so that the others find loaded what ADK loads lazily."""
    runner = Runner(app_name=APP, agent=scenario.agent(), session_service=scenario.sessions())
    return courses.outcome_of(lambda: turn(runner))


@new_folder()
def findings(product, scenario, plain):
    try:
        return list(getattr(courses, scenario.course)(product, scenario, plain))
    except courses.Failed as error:
        return [str(error)]


@click.command()
@click.argument("products", nargs=-1, type=click.Choice(list(PRODUCTS)))
@click.option("--scenario", "names", multiple=True, type=click.Choice(list(SCENARIOS)), help="Run only this one.")
def main(products, names):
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
        for scenario in map(SCENARIOS.get, names or SCENARIOS):
            click.echo(scenario.name)
            plain = plain_run(scenario)
            for product in products:
                click.echo(f"  {product:<12}{'; '.join(findings(product, scenario, plain))}")


if __name__ == "__main__":
    main()
