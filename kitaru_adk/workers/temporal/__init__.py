"""Workers on Temporal, which queues executions, notices a dead worker and keeps timers. The store decides all else."""

from kitaru_adk import extras

with extras.needed("temporal", "Temporal"):
    from kitaru_adk.workers.temporal.worker import serve

__all__ = ["serve"]
