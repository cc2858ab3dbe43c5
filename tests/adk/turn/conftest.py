import pytest

from tests.adk.turn.shop import Shop
from tests.support.services import SERVICES, STRATEGIES


def pytest_generate_tests(metafunc):
    """Give a test each `service` and each `strategy`, unless it lists its own.

    One that takes both runs each strategy in memory and on one of the two persistent services.
    """
    listed = {mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")}
    listed = {name for names in listed for name in ([names] if isinstance(names, str) else names)}
    wanted = {"service", "strategy"} & set(metafunc.fixturenames) - listed
    if wanted == {"service", "strategy"}:
        memory, *persistent = SERVICES
        if len(metafunc.function.__name__) % 2:
            persistent.reverse()
        pairs = [*((memory, strategy) for strategy in STRATEGIES), *zip(persistent, STRATEGIES, strict=True)]
        metafunc.parametrize(("service", "strategy"), pairs)
    elif wanted:
        metafunc.parametrize(*wanted, SERVICES if "service" in wanted else STRATEGIES)


@pytest.fixture(scope="package", autouse=True)
def adk_is_loaded():
    """ADK imports much on its first turn. Done here, no forked child has to."""
    Shop(ledger=None).plain("hello")
