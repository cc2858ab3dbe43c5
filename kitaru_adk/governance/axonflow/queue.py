"""The approval queue of platforms before v11: open a row, and poll it until a person has answered."""

import asyncio
import hmac
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from kitaru_adk.governance.axonflow import exchange
from kitaru_adk.governance.axonflow.connection import Connection
from kitaru_adk.governance.axonflow.exchange import BadAnswer, NoAnswer
from kitaru_adk.governance.axonflow.settings import Account, Settings
from kitaru_adk.governance.decisions import GatedCall
from kitaru_adk.runtime import ASYNC
from kitaru_adk.store import Store
from kitaru_adk.store.database import Transaction
from kitaru_adk.store.governance import tickets
from kitaru_adk.store.governance.tickets import Ticket

logger = logging.getLogger("kitaru_adk")

T = TypeVar("T")

_PATH: Final = "/api/v1/hitl/queue"
_ROW_ID: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")  # it goes into a URL and a log
_MOST_POLL_FAILURES: Final = 5


class NotApproved(Exception):
    pass


@dataclass(frozen=True)
class Queue:
    account: Account
    settings: Settings
    connection: Connection
    store: Store

    async def approval(self, call: GatedCall, row: dict[str, Any]) -> str:
        """The id of a row that approves this call, and is now spent. A crash or a cancellation keeps its ticket."""
        name, database = f"{self.account.channel} {call.key}", self.store.database
        ticket = await self._ticket(name, call, row)
        row_id = ticket.text.partition(" ")[0]
        logger.info(
            "The %s %r waits for approval %s. To answer: POST %s/approve or /reject",
            *(call.kind, call.name, row_id, f"{self.account.endpoint}{_PATH}/{row_id}"),
        )
        objection = await self._objection(row_id, ticket.opened_at + self.settings.approval_max_wait_seconds)
        is_ours = await self._write(lambda db: tickets.take(db, name, ticket.text))
        if objection or not is_ours:
            raise NotApproved(f"approval {row_id} {objection or 'has been used'}")
        await ASYNC.flush(database, database.commits)  # or a power cut could give it back after the call has run
        return row_id

    async def _ticket(self, name: str, call: GatedCall, row: dict[str, Any]) -> Ticket:
        """That of an earlier attempt, if it asked the same."""
        database, key = self.store.database, self.store.sealer.derived_key("axonflow ticket", create=True)
        asked = json.dumps([call.kind, call.name, call.args, call.prompt, call.user_id], sort_keys=True)
        terms = hmac.digest(key, asked.encode(), "sha256").hex()
        earlier: Ticket | None = await ASYNC.run(database, database.read, lambda db: tickets.get(db, name))
        if earlier and earlier.text.endswith(terms):
            return earlier
        ticket = Ticket(f"{await self._new_row(row)} {terms}", database.now())

        def keep(db: Transaction) -> None:
            tickets.drop_abandoned(db, ticket.opened_at)
            tickets.put(db, name, ticket)

        await self._write(keep)
        return ticket

    async def _new_row(self, row: dict[str, Any]) -> str:
        try:
            row_id = await self._field("request_id", _PATH, row)
            if not _ROW_ID.fullmatch(row_id):
                raise BadAnswer("the row's id is malformed")
        except (NoAnswer, BadAnswer) as failure:
            raise NotApproved(f"no approval could be requested ({failure})") from None
        return row_id

    async def _objection(self, row_id: str, deadline: float) -> str | None:
        """It looks once even after the deadline: the answer may have come while no process was running."""
        failures = 0
        while True:
            try:
                match await self._field("status", f"{_PATH}/{row_id}"):
                    case "approved":
                        return None
                    case "rejected":
                        return "was rejected"
                    case "expired":
                        return "has expired"
                    case "overridden":  # final to AxonFlow's SDK, whose plugin runs a call only on "approved"
                        return "was overridden, which is no approval"
                    case "pending":
                        failures = 0
                    case _:
                        raise BadAnswer("the row's status is unknown")
            except (NoAnswer, BadAnswer) as failure:
                if (failures := failures + 1) >= _MOST_POLL_FAILURES:
                    return f"could not be read {failures} times in a row ({failure})"
            if (remaining := deadline - self.store.database.now()) <= 0:
                return f"was not given within {self.settings.approval_max_wait_seconds:g} s"
            await asyncio.sleep(min(self.settings.approval_poll_interval_seconds, remaining))

    async def _field(self, name: str, path: str, body: Any = None) -> str:
        """Of a row, which comes bare or under `data`. Trouble with the queue must not open the breaker on checks."""
        response = await self.connection.send(exchange.request(self.account, path, body), past_breaker=True)
        fields = exchange.fields_of(response)
        value = exchange.text_of(fields["data"] if isinstance(fields.get("data"), dict) else fields, name)
        if not (response.is_success and value):
            raise exchange.bad_answer(response, self.account.secret)
        return value

    async def _write(self, operation: Callable[[Transaction], T]) -> T:
        return await ASYNC.run(self.store.database, self.store.database.write, operation)
