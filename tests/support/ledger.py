"""A count of the calls that really ran, kept outside the store and shared between processes."""

import collections
from pathlib import Path


class Ledger:
    def __init__(self, path="ledger.txt"):
        self.path = Path(path).resolve()

    def note(self, name):
        """Add a call, and return how often it has now run."""
        with self.path.open("a") as file:
            file.write(f"{name}\n")
        return self.counts[name]

    @property
    def calls(self):
        return self.path.read_text().splitlines() if self.path.exists() else []

    @property
    def counts(self):
        return collections.Counter(self.calls)

    def clear(self):
        self.path.unlink(missing_ok=True)
