"""Audits wait in the store, sealed, and a thread sends them: oldest first, and at least once."""

import atexit
import contextlib
import functools
import json
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Final

import httpx

from kitaru_adk.background import PerProcess
from kitaru_adk.errors import KitaruBackendError
from kitaru_adk.governance.axonflow import exchange
from kitaru_adk.governance.axonflow.exchange import BadAnswer, NoAnswer
from kitaru_adk.governance.axonflow.settings import Account
from kitaru_adk.runtime import ASYNC
from kitaru_adk.store import Store
from kitaru_adk.store.coordination import duties
from kitaru_adk.store.database import Transaction
from kitaru_adk.store.governance import outbox
from kitaru_adk.store.governance.outbox import Message

logger = logging.getLogger("kitaru_adk")

FLUSH_SECONDS: Final = 2.0
_BACKOFF_SECONDS: Final = (0.1, 60.0)
_CLAIM_POLL_SECONDS: Final = 0.05
_IDLE_SECONDS: Final = 1.0
_ABOUT_THE_AUDIT: Final = frozenset({400, 403, 404, 405, 409, 410, 413, 422})
"""Statuses that sending it again would not change. It is set aside, or it would hold up all that follow."""


class Outbox:
    """One process's view of one account's audits in one store. Its thread runs only while there are some."""

    def __init__(self, account: Account, timeout: float, store: Store) -> None:
        self._account, self._timeout, self._store, self._database = account, timeout, store, store.database
        self._channel = account.channel
        self._set_aside, self._claim_name = f"{self._channel} refused", f"{self._channel} sender"
        self._name = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._is_running = self._has_work = self._is_closed = False
        self._has_news = False
        """A message may have been added since the thread last looked."""
        self._is_urgent = False
        """The next try does not wait for the backoff."""
        self._hurries = self._failed_hurries = 0
        _outboxes.get().add(self)

    async def add(self, path: str, body: dict[str, Any]) -> None:
        text, database = self._store.sealer.seal(json.dumps([path, body]).encode()), self._database
        await ASYNC.run(database, database.write, lambda db: outbox.add(db, self._channel, text, database.now()))
        self._wake()

    def restore_refused(self) -> None:
        self._database.write(lambda db: outbox.move_all(db, self._set_aside, self._channel), routine=True)

    def hurry(self) -> int:
        """Try now. Returns what `wait` needs."""
        with self._changed:
            self._is_urgent, self._hurries = True, self._hurries + 1
            self._wake()
            return self._hurries

    def wait(self, hurry: int, deadline: float) -> bool:
        """Whether all are sent. It gives up once a try that began after `hurry` has failed."""
        with self._changed:
            self._changed.wait_for(
                lambda: not self._has_work or self._failed_hurries >= hurry, deadline - time.monotonic()
            )
            return not self._has_work

    @property
    def has_work(self) -> bool:
        return self._has_work

    def close(self) -> None:
        with self._changed:
            self._is_closed, self._has_work = True, False
            self._changed.notify_all()

    def _wake(self) -> None:
        with self._changed:
            if self._is_closed:
                return
            self._has_work = self._has_news = True
            self._changed.notify_all()
            if not self._is_running:
                threading.Thread(target=self._serve, name="kitaru-adk-audits", daemon=True).start()
                self._is_running = True

    def _serve(self) -> None:
        # A sync client, because an event loop cannot resolve a name once the interpreter has begun to exit.
        with contextlib.ExitStack() as cleanup:
            client = functools.cache(lambda: cleanup.enter_context(httpx.Client(**exchange.client_options())))
            while self._round(client):
                pass

    def _round(self, client: Callable[[], httpx.Client]) -> bool:
        """One try, and the pause after it. False once the thread is to end."""
        with self._changed:
            is_urgent, hurries = self._is_urgent, self._hurries
            self._is_urgent = self._has_news = False
        try:
            pause, has_failed = self._send_oldest(client, is_urgent), False
        except (NoAnswer, BadAnswer):  # the message now has its due time
            pause, has_failed = 0.0, True
        except Exception as error:
            is_bug = not isinstance(error, KitaruBackendError)
            logger.warning("AxonFlow's audits cannot be sent for now: %s", error, exc_info=is_bug)
            pause, has_failed = _BACKOFF_SECONDS[1], True
        with self._changed:
            if has_failed:
                self._failed_hurries = hurries
            if pause is None:
                self._has_work = self._has_news
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._has_work or self._is_closed, _IDLE_SECONDS)
            else:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_urgent or self._is_closed, pause)
            self._is_running = self._has_work and not self._is_closed
            return self._is_running

    def _send_oldest(self, client: Callable[[], httpx.Client], is_urgent: bool) -> float | None:
        """The seconds until it is worth looking again, or None if there is nothing to send."""
        database = self._database
        message = database.read(lambda db: outbox.oldest(db, self._channel))
        if message is None or (message.tries and not is_urgent and message.due_at > database.now()):
            database.flush()
            return None if message is None else min(message.due_at - database.now(), _BACKOFF_SECONDS[1])
        claim = f"{database.owner} {self._name}"
        if (claimed := database.write(lambda db: self._claim(db, claim), routine=True)) is None:
            return _CLAIM_POLL_SECONDS
        try:
            self._send(client, claimed)
        except Exception as failure:
            is_refused = isinstance(failure, BadAnswer) and failure.status in _ABOUT_THE_AUDIT
            self._settle(claimed, claim, is_sent=False, is_refused=is_refused)
            if is_refused:
                logger.error("AxonFlow refused an audit (%s). It is kept for flush(resend_refused=True).", failure)
                return 0.0
            if not claimed.tries:
                logger.warning("An audit did not reach AxonFlow (%s). It is kept, and will be sent again.", failure)
            raise
        self._settle(claimed, claim, is_sent=True, is_refused=False)
        return 0.0

    def _claim(self, db: Transaction, claim: str) -> Message | None:
        """One sender at a time among all processes, or they would send out of order, and each one everything."""
        patience = 4 * self._timeout  # connecting, TLS, writing and reading
        if not duties.is_open_to(db, self._database, self._claim_name, claim, patience=patience):
            return None
        if message := outbox.oldest(db, self._channel):
            duties.sign(db, self._database, self._claim_name, claim)
        return message

    def _settle(self, message: Message, claim: str, *, is_sent: bool, is_refused: bool) -> None:
        def settle(db: Transaction) -> None:
            if not duties.resign(db, self._claim_name, claim):
                return  # another sender took over, and the number may be a new message's by now
            if is_sent:
                outbox.remove(db, message.number)
            elif is_refused:
                outbox.move(db, message.number, self._set_aside)
            else:
                least, most = _BACKOFF_SECONDS
                pause = min(least * 2 ** min(message.tries, 30), most)
                outbox.postpone(db, message.number, self._database.now() + pause)

        self._database.write(settle, routine=True)

    def _send(self, client: Callable[[], httpx.Client], message: Message) -> None:
        request = exchange.request(self._account, *json.loads(self._store.sealer.unseal(message.text)))
        request.extensions["timeout"] = httpx.Timeout(self._timeout).as_dict()
        with exchange.setting_up():
            send = client().send
        with exchange.sorting_failures(self._timeout):
            response = send(request)
        fields = exchange.fields_of(response)
        # A proxy's login page is a 200 too.
        if not response.is_success or (response.content and not fields) or fields.get("success") is False:
            raise exchange.bad_answer(response, self._account.secret)


def flush(outboxes: Iterable[Outbox], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    hurried = [(each, each.hurry()) for each in outboxes]
    return [each.wait(hurry, deadline) for each, hurry in hurried].count(False) == 0


@atexit.register
def _flush_at_exit() -> None:
    if not flush([each for each in _outboxes.get() if each.has_work], FLUSH_SECONDS):
        logger.warning("Some audits have not reached AxonFlow. The next process that uses the store sends them.")


_outboxes: PerProcess[weakref.WeakSet[Outbox]] = PerProcess(weakref.WeakSet)
