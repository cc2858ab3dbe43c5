"""Sparing calls the timeout while the platform is down."""

import contextlib
import time
from collections.abc import Iterator

from kitaru_adk.governance.axonflow.exchange import BadAnswer, NoAnswer


class Breaker:
    """For use on one thread."""

    def __init__(self, threshold: int, recovery_seconds: float) -> None:
        self._threshold, self._recovery_seconds = threshold, recovery_seconds
        self._silences, self._probe_at, self._is_probing = 0, 0.0, False

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Any answer closes it, even a refusal. A cancellation tells nothing, and lets the next request probe."""
        if is_probe := self._silences >= self._threshold:
            if self._is_probing or time.monotonic() < self._probe_at:
                raise NoAnswer(f"the breaker is open after {self._silences} requests without an answer")
            self._is_probing = True
        try:
            yield
        except NoAnswer:
            self._silences += 1
            self._probe_at = time.monotonic() + self._recovery_seconds
            raise
        except BadAnswer:
            self._silences = 0
            raise
        else:
            self._silences = 0
        finally:
            if is_probe:
                self._is_probing = False
