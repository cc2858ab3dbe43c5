import collections
import gc
import inspect
import sys
import zlib

import pytest

import kitaru_adk
from kitaru_adk.values import known_secrets
from tests.support.ledger import Ledger
from tests.support.postgres import Postgres


def pytest_addoption(parser):
    parser.addoption("--all-stores", action="store_true", help="run every case of `both_stores` tests on PostgreSQL")
    parser.addoption("--costly", action="store_true", help="also run the tests that are marked `costly`, as CI does")
    parser.addoption("--thorough", action="store_true", help="also run those, and the ones that are marked `thorough`")
    parser.addoption("--generated-flows", type=int, default=6, help="how many generated flows to kill and resume")


def pytest_collection_modifyitems(config, items):
    spare = set() if config.getoption("all_stores") else _spare_postgres_cases(items)
    if not config.getoption("thorough"):
        spare |= _thorough_cases([item for item in items if item not in spare])
        if not config.getoption("costly"):
            spare |= {item for item in items if item.get_closest_marker("costly")}
    config.hook.pytest_deselected(items=[item for item in items if item in spare])
    items[:] = [item for item in items if item not in spare]
    # A fork costs in proportion to the memory of its parent, and importing LiteLLM doubles that.
    items.sort(key=lambda item: "litellm" in item.name)


def _thorough_cases(items):
    """`thorough(but=N)` leaves N of a test's cases in the default run. They are picked by their names."""
    cases = collections.defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("thorough"):
            cases[item.path, item.originalname, marker.kwargs.get("but", 0)].append(item)

    def order(item):  # LiteLLM alone takes seconds to import
        return "litellm" in item.name, zlib.crc32(item.name.encode())

    return {item for (*_, kept), group in cases.items() for item in sorted(group, key=order)[kept:]}


def _spare_postgres_cases(items):
    """One case of each test is kept, picked by its name so that every mode gets its share.

    `both_stores(every_case=True)` keeps all, and `both_stores(on_request=True)` none.
    """
    cases, spare = collections.defaultdict(list), set()
    for item in items:
        marker = item.get_closest_marker("both_stores")
        is_postgres = hasattr(item, "callspec") and item.callspec.params.get("store") == "postgres"
        if marker and is_postgres and not marker.kwargs.get("every_case"):
            spare.add(item)
            if not marker.kwargs.get("on_request"):
                cases[item.path, item.originalname].append(item)
    return spare - {group[zlib.crc32(name.encode()) % len(group)] for (_, name), group in cases.items()}


@pytest.fixture(scope="module", autouse=True)
def imports_are_frozen():
    """Each full collection would otherwise walk all of ADK, and copy every page that is shared with a fork."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_stores") and not metafunc.definition.get_closest_marker("sqlite"):
        metafunc.parametrize("store", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(autouse=True)
def store(request, tmp_path, monkeypatch):
    """Each test has a folder and a store of its own, which the processes that it starts inherit."""
    is_postgres = getattr(request, "param", "sqlite") == "postgres"
    path = request.getfixturevalue("postgres").url() if is_postgres else tmp_path / "store.db"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KITARU_ADK_STORE", str(path))
    monkeypatch.delenv("KITARU_ADK_KEY", raising=False)
    monkeypatch.delenv("KITARU_ADK_TEMPORAL", raising=False)
    if is_postgres:
        monkeypatch.setenv("KITARU_ADK_KEY", "the key of the tests")
    yield path
    kitaru_adk.configure(**dict.fromkeys(inspect.signature(kitaru_adk.configure).parameters))


@pytest.fixture(autouse=True)
def no_secret_is_known(monkeypatch):
    """A process remembers the secrets that it has met, and one test's is another's plain text."""
    for tier in ("_declared", "_sensitive"):
        monkeypatch.setattr(known_secrets, tier, known_secrets._Known())


@pytest.fixture(autouse=True)
def no_app_is_known():
    """A process remembers its runners, and one test's app has the name of another's."""
    yield
    if plugin := sys.modules.get("kitaru_adk.adk.served.plugin"):
        plugin.flows_in_process.clear()
    if folders := sys.modules.get("kitaru_adk.adk.served.folders"):
        folders._named_folders.clear()


@pytest.fixture(autouse=True)
def own_modules_are_forgotten(tmp_path):
    """One test's agent folder has the name of another's, whose forked server would find the wrong one imported."""
    known = set(sys.modules)
    yield
    for name in sys.modules.keys() - known:
        found = getattr(sys.modules[name], "__dict__", {})
        if any(str(tmp_path) in str(found.get(place)) for place in ("__file__", "__path__")):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(tmp_path))]


@pytest.fixture
def client(store):
    return kitaru_adk.KitaruClient()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.txt")
