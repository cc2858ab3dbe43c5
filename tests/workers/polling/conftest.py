import pytest

from tests.workers.fleet import Fleet


@pytest.fixture
def fleet(store):
    with Fleet() as started:
        yield started
