import signal
import tempfile
from pathlib import Path

import pytest

from kitaru_adk.governance.policy import Policy
from kitaru_adk.governance.signer import server  # noqa: F401  imported once, not in each fork
from tests.governance.signer.rig import Signer


@pytest.fixture
def signer(store):
    """Not yet started. Its folder has a path short enough for a socket, and other users may enter it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        made = Signer(Path(folder))
        if isinstance(store, str):  # a schema of its own on the same PostgreSQL
            made.store = f"{store}_signer"
        Policy.load(made.policy)  # imports CEL once, not in each fork
        yield made
        if made.child is not None:
            made.stop(signal.SIGKILL)
