"""Several statements in one round trip, through libpq's pipeline mode.

psycopg's cursors and its own pipelines cost several times what the server spends on the store's short statements.
"""

import collections
import functools
import itertools
import re
import select
from collections.abc import Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

Statement: TypeAlias = tuple[str, Sequence[Any]]
"""SQL with `?` for each parameter, and the parameters."""

_ESCAPED: Final = "\x01"
_USES_BEFORE_PREPARING: Final = 3
_MOST_REMEMBERED: Final = 500
_PACKET_BYTES: Final = 1400
_BYTES_AROUND_A_VALUE: Final = 6
_BYTES_AROUND_A_STATEMENT: Final = 50


class _Request(NamedTuple):
    """A statement as libpq takes it."""

    sql: bytes
    values: Sequence[Any] = ()
    types: Any = None
    formats: Any = None


class Rows:
    """What a statement gave."""

    def __init__(self, rows: Sequence[Any] = ()) -> None:
        self._rows = iter(rows)

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchall(self) -> list[Any]:
        return list(self._rows)


class PipelinedConnection(psycopg.Connection[Any]):
    """For one thread at a time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._uses = collections.Counter[object]()
        self._names: dict[object, bytes] = {}
        """By its text and the types of its parameters, the name of each statement that the server has prepared."""
        self._numbers = itertools.count()

    @functools.cached_property
    def _adapter(self) -> psycopg.abc.Transformer:
        return Transformer(self)

    def run(self, statements: Sequence[Statement]) -> list[Rows]:
        """The rows of each, or the first error. In a transaction, the server refuses all that follows an error."""
        if len(self._uses) > _MOST_REMEMBERED:
            self._uses.clear()
            self._names.clear()
            self.run([("DEALLOCATE ALL", ())])
        # First, since a value that cannot be sent must leave the connection as it was.
        requests = list(itertools.starmap(self._request, statements))
        try:
            self.pgconn.enter_pipeline_mode()
            preparations, syncs = self._send(requests)
            results = self._receive(syncs)
            self.pgconn.exit_pipeline_mode()
        except BaseException:
            self.pgconn.finish()  # there is no telling how far the exchange has come
            raise
        answers = []
        for result, preparation in zip(results, preparations, strict=True):
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            if preparation is None:
                answers.append(self._rows(result))
            else:
                self._names.update(preparation)
        return answers

    def _request(self, sql: str, parameters: Sequence[Any]) -> _Request:
        if not parameters:
            return _Request(_numbered(sql))
        sent = [_escaped(value) if isinstance(value, str) else value for value in parameters]
        values = self._adapter.dump_sequence(sent, [PyFormat.AUTO] * len(sent))
        return _Request(_numbered(sql), values, self._adapter.types, self._adapter.formats)

    def _send(self, requests: list[_Request]) -> tuple[list[dict[object, bytes] | None], int]:
        """For each result to come, the statement that it prepares, if any. And how many syncs will come with them.

        Only after a sync does the server time out a client that falls silent with its locks held. So each packet
        ends with one, and a large statement lies between two.
        """
        pgconn, preparations = self.pgconn, list[dict[object, bytes] | None]()
        syncs = unsynced_bytes = 0
        for sql, values, types, formats in requests:
            name = self._names.get(key := (sql, types))
            size = _BYTES_AROUND_A_STATEMENT + (0 if name else len(sql))
            size += _BYTES_AROUND_A_VALUE * len(values) + sum(map(len, filter(None, values)))
            if unsynced_bytes and unsynced_bytes + size > _PACKET_BYTES:
                self._sync()
                syncs, unsynced_bytes = syncs + 1, 0
            unsynced_bytes += size
            if name is None and sql != b"COMMIT":
                self._uses[key] += 1
                if self._uses[key] % _USES_BEFORE_PREPARING == 0:
                    name = b"kitaru_adk_%d" % next(self._numbers)
                    pgconn.send_prepare(name, sql, types)
                    preparations.append({key: name})
            if name is None:
                pgconn.send_query_params(sql, values, types, formats, Format.BINARY)
            else:
                pgconn.send_query_prepared(name, values, formats, Format.BINARY)
            preparations.append(None)
        self._sync()
        return preparations, syncs + 1

    def _sync(self) -> None:
        self.pgconn.pipeline_sync()
        while self.pgconn.flush():
            self._wait(select.POLLIN | select.POLLOUT)

    def _receive(self, syncs: int) -> list[PGresult]:
        pgconn, results = self.pgconn, []
        while syncs:
            while pgconn.is_busy():
                self._wait(select.POLLIN)
            if (result := pgconn.get_result()) is None:  # between two results
                if self.closed:
                    raise psycopg.OperationalError("the connection is lost")
            elif result.status == ExecStatus.PIPELINE_SYNC:
                syncs -= 1
            else:
                results.append(result)
        return results

    def _wait(self, events: int) -> None:
        poll = select.poll()
        poll.register(self.pgconn.socket, events)
        poll.poll()
        self.pgconn.consume_input()

    def _rows(self, result: PGresult) -> Rows:
        if not result.ntuples:
            return Rows()
        self._adapter.set_pgresult(result)
        try:
            return Rows(self._adapter.load_rows(0, result.ntuples, _row))
        finally:
            result.clear()


@functools.lru_cache(maxsize=512)
def _numbered(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


def _escaped(text: str) -> str:
    """PostgreSQL's text cannot hold a NUL, and a name that a model made up can."""
    if "\0" in text or text.startswith(_ESCAPED):
        return _ESCAPED + text.encode().hex()
    return text


def _row(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        bytes.fromhex(value[1:]).decode() if isinstance(value, str) and value.startswith(_ESCAPED) else value
        for value in values
    )
