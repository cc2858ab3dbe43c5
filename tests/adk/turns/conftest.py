import pytest

from tests.adk.turns.shop import Shop
from tests.support.services import SERVICES, STRATEGIES


@pytest.fixture(params=SERVICES)
def service(request):
    return request.param


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    return request.param


@pytest.fixture(scope="package", autouse=True)
def adk_is_loaded():
    """ADK imports much on its first turn. Done here, no forked child has to."""
    Shop(ledger=None).plain("hello")
