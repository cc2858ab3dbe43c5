"""What a store's task queues and workflows are called."""

import hashlib
import os
import weakref
from dataclasses import dataclass
from datetime import timedelta
from typing import Final
from urllib.parse import quote

from kitaru_adk.store import Store
from kitaru_adk.store.coordination import workers
from kitaru_adk.store.records import ExecutionRecord

WORKFLOW: Final = "kitaru-adk-execution"
ACTIVITY: Final = "attempt"
SIGNAL: Final = "wake"

SILENCE: Final = timedelta(seconds=5)
"""After this long without a word from a worker, Temporal gives its task to another."""

_LONGEST_PART: Final = 100  # Temporal's own database may keep as few as 255 characters of a name

_store_ids: weakref.WeakKeyDictionary[Store, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Names:
    prefix: str

    @classmethod
    def of(cls, store: Store) -> "Names":
        """A store keeps an id of its own, because machines may reach it under different URLs."""
        if store not in _store_ids:
            _store_ids[store] = store.database.write(workers.store_id, routine=True)
            store.database.flush()
        return cls(f"{os.environ.get('TEMPORAL_TASK_QUEUE', '').strip() or 'kitaru-adk'}/{_store_ids[store]}")

    def queue(self, flow: str) -> str:
        return f"{self.prefix}/{_part(flow)}"

    def workflow(self, execution: ExecutionRecord) -> str:
        return f"{self.queue(execution.flow)}/{_part(execution.exec_id)}"


def _part(name: str) -> str:
    quoted = quote(name, safe="")
    return quoted if len(quoted) <= _LONGEST_PART else f"{quoted[:60]}+{hashlib.sha256(name.encode()).hexdigest()[:32]}"
