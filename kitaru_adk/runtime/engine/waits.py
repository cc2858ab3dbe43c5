"""Matching an attempt's questions with the waits that the execution has recorded.

New waits are written with the attempt's next commit. Expiry was settled when the attempt began, and only a sleep can
end while it runs.
"""

import collections
import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kitaru_adk import settings, values
from kitaru_adk.errors import KitaruBackendError, KitaruError
from kitaru_adk.runtime.engine.concurrency.task_names import task_name
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.journal import Journal
from kitaru_adk.runtime.engine.mailbox import Mailbox, json_form, refusal
from kitaru_adk.runtime.engine.replay import Source
from kitaru_adk.runtime.failures import cause_chain
from kitaru_adk.runtime.sync_async import BLOCKING, complete
from kitaru_adk.store import Store, messages
from kitaru_adk.store.records import MessageRecord, MessageStatus, WaitRecord, WaitStatus

logger = logging.getLogger("kitaru_adk")

_SETTLED = (WaitStatus.ANSWERED, WaitStatus.EXPIRED)


@dataclass(frozen=True, kw_only=True)
class Question:
    name: str
    text: str | None = None
    json_schema: dict[str, Any] | None = None
    metadata: Any = None
    expires_in: float | None = None
    parse: Callable[[Any], Any] | None = None
    """From the stored answer to the value. A `ValueError` rejects the answer, and the question is asked again."""
    about: str | None = None
    """For a question of the runtime's own: what identifies it, in place of its content. No replay inherits it."""
    wait_id: str | None = None
    """Its id, if it stands for something that has one."""
    command: str | None = None
    """What a person must type to answer it, if `executions input` will not do."""
    recheck_in: float | None = None
    """Its answer is kept elsewhere: wake the execution after this many seconds, to look."""
    stands_for: str | None = None
    """A key for the request that it passes on, by which whoever answers that request can find the wait."""
    takes_messages: bool = False
    timer: bool = False
    secret: bool = False


@dataclass(frozen=True)
class Answer:
    value: Any
    expired: bool
    carried: bool
    wait_id: str


class Waits:
    def __init__(self, store: Store, history: History, journal: Journal, source: Source | None) -> None:
        self._store, self._history, self._journal = store, history, journal
        self._lock = threading.Lock()
        self._unclaimed = _grouped(history.waits, lambda wait: wait.key)
        self._counts = collections.Counter(wait.key for wait in history.waits)
        is_of_import = source is not None and source.history.execution.imported is not None
        self._lineage: Callable[[WaitRecord], str] = key_after_export if is_of_import else lambda wait: wait.key
        self._inheritance = _grouped(source.history.waits if source else [], self._lineage)
        for wait in history.waits:  # each has had its turn at the source's answers
            _take(self._inheritance[self._lineage(wait)], wait.task)
        self._mailbox = Mailbox(history.messages, source.history.messages if source else [])
        self.open: dict[str, WaitRecord] = {}
        """The waits that this attempt has reached and found unanswered."""
        self.rechecks: list[float] = []
        self.any_carried = False
        self._expiries: list[tuple[BaseException, str]] = []

    def ask(self, question: Question) -> Answer | None:
        """The answer, or None if there is none yet."""
        wait = self._claim(question)
        if question.takes_messages and wait.status == WaitStatus.PENDING:
            if wait.takes_messages:
                self._receive(wait, question)
            else:  # it wakes as it parks, if there is a message for it
                messages.accept_at(self._store.database, self._history.execution.number, wait)
        return self._settle(wait, question)

    def _receive(self, wait: WaitRecord, question: Question) -> None:
        """Answer the wait with the first message that fits it, and set aside those before."""
        with self._lock:
            while message := self._mailbox.pop(wait):
                try:
                    wait.answer = self._as_answer(message, question)
                except ValueError as error:
                    exec_id = self._history.execution.exec_id
                    logger.warning("A message for wait %r of execution %s was set aside: %s", wait.name, exec_id, error)
                    self._journal.put_message(message.set_aside(wait.wait_id, self._journal.pack(str(error))))
                else:
                    wait.status, wait.settled_at = WaitStatus.ANSWERED, self._store.database.now()
                    wait.carried = message.origin is not None
                    self._journal.put_message(replace(message, status=MessageStatus.TAKEN, wait_id=wait.wait_id), wait)
                    return

    def _as_answer(self, message: MessageRecord, question: Question) -> str:
        """Raises `ValueError` if the wait cannot take it."""
        try:
            value = self._store.load(message.value)["value"]
        except KitaruBackendError:
            raise
        except KitaruError as error:  # such as an object of a class that only its sender has
            raise ValueError(str(error)) from None
        if reason := refusal(value, question.json_schema):
            raise ValueError(reason)
        if question.parse:
            question.parse(json_form(value))
        return message.value

    def _claim(self, question: Question) -> WaitRecord:
        content = {"question": question.text, "schema": question.json_schema, "metadata": question.metadata}
        what = f"The question or metadata of wait {question.name!r}"
        key = values.fingerprint([question.name, question.about or content], what)
        task = task_name()
        with self._lock:
            wait = _take(self._unclaimed[key], task) or self._open(question, key, task, content)
        if wait.status == WaitStatus.WITHDRAWN:
            wait.expires_at = None if question.expires_in is None else self._store.database.now() + question.expires_in
            self._reopen(wait)
        return wait

    def _settle(self, wait: WaitRecord, question: Question) -> Answer | None:
        if wait.timer and wait.status == WaitStatus.PENDING and self._seconds_left(wait) <= 0:
            self._expire(wait)
        answer = self._answer(wait, question) if wait.status in _SETTLED else None
        if answer is None:
            self.open[wait.wait_id] = wait
            self.rechecks += [] if question.recheck_in is None else [question.recheck_in]
        else:
            self.any_carried |= answer.carried and not wait.timer
        return answer

    def outwait(self, question: Question, limit: float) -> bool:
        """Ask a timer, and block until its time if that is at most `limit` seconds away. True if its time has come."""
        wait = self._claim(question)
        if self._settle(wait, question) is not None:
            return True
        if (seconds := self._seconds_left(wait)) > limit:
            return False
        time.sleep(max(seconds, 0))
        self._expire(wait)
        self.note_settled(wait.wait_id)
        complete(self._journal.check_in(BLOCKING))  # a loop that only sleeps must notice a cancellation too
        return True

    def keep_open(self, waits: list[WaitRecord], *, recheck_in: float) -> None:
        """For waits that this attempt cannot ask again, and that it must not withdraw."""
        self.open.update((wait.wait_id, wait) for wait in waits)
        self.rechecks.append(recheck_in)

    def note_settled(self, wait_id: str) -> None:
        """Its answer has come since it was asked, by another way than this wait."""
        self.open.pop(wait_id, None)

    def note_expiry(self, error: BaseException, answer: Answer) -> None:
        self._expiries.append((error, answer.wait_id))

    def ask_again_if_cause_of(self, failure: BaseException) -> None:
        """Withdraw the waits whose expiry failed the execution: otherwise no retry or replay could ever pass them."""
        causes = cause_chain(failure)
        expired = {wait_id for error, wait_id in self._expiries if id(error) in causes}
        for wait in self._history.waits:
            if wait.wait_id in expired:
                wait.status = WaitStatus.WITHDRAWN
                self._journal.put_wait(wait)

    def _open(self, question: Question, key: str, task: str, content: dict[str, Any]) -> WaitRecord:
        now, waits = self._store.database.now(), self._history.waits
        self._counts[key] += 1
        wait = WaitRecord(
            position=len(waits),
            wait_id=question.wait_id or values.hash_of(self._history.execution.exec_id, key, self._counts[key])[:12],
            name=question.name,
            key=key,
            task=task,
            timer=question.timer,
            takes_messages=question.takes_messages,
            secret=question.secret,
            stands_for=question.stands_for,
            opened_at=now,
            expires_at=None if question.expires_in is None else now + question.expires_in,
            question=self._journal.pack(_as_stored(content) | {"command": question.command}),
        )
        inherited = _take(self._inheritance[self._lineage(wait)], task)
        if inherited and question.takes_messages and self._mailbox.follow(wait, inherited):
            inherited = None
        if inherited and inherited.status in _SETTLED and (question.timer or not question.about):
            wait.status, wait.answer, wait.settled_at, wait.carried = inherited.status, inherited.answer, now, True
        waits.append(wait)
        self._journal.put_wait(wait)
        return wait

    def _answer(self, wait: WaitRecord, question: Question) -> Answer | None:
        if wait.status == WaitStatus.EXPIRED:
            return Answer(None, expired=True, carried=bool(wait.carried), wait_id=wait.wait_id)
        value = self._store.load(wait.answer)["value"]
        try:
            if question.takes_messages and question.parse:
                value = json_form(value)  # a message is stored as it was sent
            return Answer(question.parse(value) if question.parse else value, False, bool(wait.carried), wait.wait_id)
        except ValueError as error:
            # Only the flow's own process has the schema's validators, so this is the first chance to run them.
            logger.warning("The answer to wait %r was rejected, and it is asked again: %s", wait.name, error)
            refused = values.Packed(wait.answer or "null", {})  # as it is stored, so that a form can offer it again
            wait.answer = self._journal.pack({"rejection": str(error), "refused": refused})
            self._reopen(wait)
            return None

    def _seconds_left(self, wait: WaitRecord) -> float:
        assert wait.expires_at is not None
        return wait.expires_at - self._store.database.now()

    def _expire(self, wait: WaitRecord) -> None:
        wait.status = WaitStatus.EXPIRED
        wait.settled_at = self._store.database.now()
        self._journal.put_wait(wait)

    def _reopen(self, wait: WaitRecord) -> None:
        wait.status, wait.settled_at, wait.carried, wait.announced = WaitStatus.PENDING, None, False, False
        self._journal.put_wait(wait)


def _as_stored(content: dict[str, Any]) -> dict[str, Any]:
    # The schema is text, or a property with a secret's name would be sealed. Whoever answers may not know those names.
    return content | {"schema": json.dumps(content["schema"]), "secret_names": sorted(settings.secret_state_keys())}


def read_question(store: Store, wait: WaitRecord, view: values.View) -> dict[str, Any]:
    """Its "question", "schema", "metadata", "secret_names" and "command"."""
    content: dict[str, Any] = store.load(wait.question, view)
    return content | {"schema": json.loads(content["schema"])}


def key_after_export(wait: WaitRecord) -> str:
    """A sign-in's question quotes an address from a sealed credential, so without secrets it is worded otherwise."""
    return wait.name if wait.secret else wait.key


def _grouped(waits: list[WaitRecord], key: Callable[[WaitRecord], str]) -> dict[str, list[WaitRecord]]:
    grouped = collections.defaultdict(list)
    for wait in waits:
        grouped[key(wait)].append(wait)
    return grouped


def _take(equal: list[WaitRecord], task: str) -> WaitRecord | None:
    """Among equal waits, the next that this task opened, else the next of all."""
    return equal.pop(next((index for index, wait in enumerate(equal) if wait.task == task), 0)) if equal else None
