"""Looking for a secret wherever an execution leaves traces."""

from pathlib import Path

from kitaru_adk import KitaruClient
from tests.cli.terminal import executions
from tests.support.leaks import spellings


def traces(exec_id="x"):
    found = {
        path.name: path.read_bytes() for path in [*Path().rglob("store.db*"), *Path().glob("log.txt")] if path.is_file()
    }
    assert found["store.db"]
    client = KitaruClient().executions
    execution = client.get(exec_id)
    shown = [client.list(), execution.checkpoints, execution.failure, client.pending_waits(exec_id)]
    found["client"] = repr(shown).encode()
    for form in ("text", "json"):
        run = executions("get", exec_id, "-o", form)
        assert exec_id in run.out
        found[f"get -o {form}"] = (run.out + run.err).encode()
    return found


def leaks(*secrets):
    """The places that hold one of these."""
    wanted = [spelling for secret in secrets for spelling in spellings(secret)]
    return [place for place, data in traces().items() if any(spelling in data for spelling in wanted)]
