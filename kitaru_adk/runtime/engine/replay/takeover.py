"""One piece of work is finished once: a replay that goes on with an unfinished source takes it over first."""

from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.journal import Journal
from kitaru_adk.runtime.host import wake_from, wake_parent
from kitaru_adk.runtime.sync_async import IOMode
from kitaru_adk.store import takeover
from kitaru_adk.store.records import ExecutionRecord, ExecutionStatus


def has_taken_over(replay: ExecutionRecord, source: ExecutionRecord) -> bool:
    """Whether it was this very replay, and not a deleted one whose id it now has."""
    return source.taken_over_by == replay.exec_id and replay.started_at <= (source.ended_at or 0)


class Takeover:
    """Whose the source's work is, as one attempt of a replay knows it. Making one reads the store."""

    def __init__(self, journal: Journal, source: History, replay: ExecutionRecord, inherited: str | None) -> None:
        self._journal = journal
        self._source = source
        self.is_done = has_taken_over(replay, source.execution)
        self.obstacle = None if self.is_done else self._find_obstacle() or inherited
        """Why the source cannot be taken over, as a clause that follows its id. None if it can be, or has been."""

    def _find_obstacle(self) -> str | None:
        execution = self._source.execution
        if execution.status == ExecutionStatus.COMPLETED:
            return "has completed"
        if execution.imported:
            return "was imported, and may have gone on where it came from"
        if execution.taken_over_by is not None:
            return f"was taken over by {execution.taken_over_by}"
        return "is still running" if self._journal.store.executions.has_live_owner(execution) else None

    async def complete(self, io: IOMode) -> bool:
        """Take the source over, on disk, unless it has moved since it was read. True if it is this replay's."""
        if not self.is_done and self.obstacle is None:
            journal, source = self._journal, self._source
            arguments = (journal.store.database, journal.lease, source.execution, list(source.checkpoints.values()))
            if await journal.ask_store(io, takeover.take_over, *arguments):
                journal.flush_before_acting()
                await journal.flush(io)
                self.is_done = True
                await wake_from(io, journal.store, source.execution)
                await wake_parent(io, journal.store, source.execution)
            else:
                self.obstacle = "has moved on since this replay read it"
        return self.is_done
