"""Flows, checkpoints and waits. The layers above import the names below, and no module of this package.

`api` is what flows call. `execution` starts an execution and makes attempts at it. Inside an attempt, every recorded
call, whatever its kind, is a `Call` that `perform` either answers from a record or runs and records.
"""

from kitaru_adk.runtime.api.checkpoint import checkpoint
from kitaru_adk.runtime.api.children import gather
from kitaru_adk.runtime.api.context import current_execution_id, idempotency_key, log
from kitaru_adk.runtime.api.flow import MAX_ID_LENGTH, Flow, flow, recover
from kitaru_adk.runtime.api.handle import FlowHandle, handle_or_raise
from kitaru_adk.runtime.api.terminal import ask_on_terminal, has_terminal
from kitaru_adk.runtime.api.wait import ask_all, flow_body, make_question, sleep, wait
from kitaru_adk.runtime.engine import ordering
from kitaru_adk.runtime.engine.call import Adopted, Call, Given, PoorResult, RetryRule
from kitaru_adk.runtime.engine.concurrency.processes import refuse_in_child_process
from kitaru_adk.runtime.engine.concurrency.task_names import name_tasks_on
from kitaru_adk.runtime.engine.concurrency.timeouts import timeouts_paused
from kitaru_adk.runtime.engine.delivery import Delivery
from kitaru_adk.runtime.engine.history import History
from kitaru_adk.runtime.engine.input_diff import GROUPS, changed_names, contrast, describe_changes
from kitaru_adk.runtime.engine.interception import model_seconds
from kitaru_adk.runtime.engine.journal import Journal
from kitaru_adk.runtime.engine.lifecycle import Overtaken
from kitaru_adk.runtime.engine.permission import permit_unrecorded
from kitaru_adk.runtime.engine.questions import choices_in, without_answers
from kitaru_adk.runtime.engine.replay import Live, Mode
from kitaru_adk.runtime.engine.resolve import perform, resolve
from kitaru_adk.runtime.engine.scope import Scope, current_scope
from kitaru_adk.runtime.engine.tries.limits import is_under_limit, note_tokens
from kitaru_adk.runtime.engine.tries.retries import with_retries
from kitaru_adk.runtime.engine.waits import Question, key_after_export, read_question
from kitaru_adk.runtime.execution.answers import give_answer
from kitaru_adk.runtime.execution.deadlines import cancel_if_overdue
from kitaru_adk.runtime.execution.driver import DRY_RUN_STOPPED, AttemptResult
from kitaru_adk.runtime.execution.events import WITHDRAWN, recorded_events
from kitaru_adk.runtime.execution.launcher import (
    Launcher,
    calls_run_again,
    queue_replay,
    resume_all,
    scheduled_execution,
)
from kitaru_adk.runtime.execution.messages import send_message
from kitaru_adk.runtime.execution.registry import (
    Definition,
    Options,
    find_flow,
    is_flow_loaded,
    load_module,
    only_importing,
)
from kitaru_adk.runtime.execution.usage import TOKEN_COUNTS, Meter, Usage, dollars, priced, usage_in_words
from kitaru_adk.runtime.execution.views import (
    Calls,
    Checkpoint,
    Execution,
    FailureInfo,
    Message,
    PendingWait,
    choices_of,
    execution_view,
    find_execution,
    moment,
    pending_waits,
    status_of,
)
from kitaru_adk.runtime.failures import cause_chain, describe_error, message_of, rebuild_error, tidy_unhandled_logs
from kitaru_adk.runtime.host import CRASH_LIMIT, Host, before_each_attempt, cancel, wake
from kitaru_adk.runtime.interruptions import Cancelled, Interruption
from kitaru_adk.runtime.options import CheckpointConfig, RateLimit, Retries, checked_config
from kitaru_adk.runtime.sync_async import (
    ASYNC,
    BLOCKING,
    IOMode,
    blocked_loops,
    complete,
    current_task,
    is_on_own_loop,
    on_new_loop,
    running_loop,
)
from kitaru_adk.runtime.timing import Schedule
from kitaru_adk.runtime.trial import Note, Trial

__all__ = [
    "ASYNC",
    "BLOCKING",
    "CRASH_LIMIT",
    "DRY_RUN_STOPPED",
    "GROUPS",
    "MAX_ID_LENGTH",
    "TOKEN_COUNTS",
    "WITHDRAWN",
    "Adopted",
    "AttemptResult",
    "Call",
    "Calls",
    "Cancelled",
    "Checkpoint",
    "CheckpointConfig",
    "Definition",
    "Delivery",
    "Execution",
    "FailureInfo",
    "Flow",
    "FlowHandle",
    "Given",
    "History",
    "Host",
    "IOMode",
    "Interruption",
    "Journal",
    "Launcher",
    "Live",
    "Message",
    "Meter",
    "Mode",
    "Note",
    "Options",
    "Overtaken",
    "PendingWait",
    "PoorResult",
    "Question",
    "RateLimit",
    "Retries",
    "RetryRule",
    "Schedule",
    "Scope",
    "Trial",
    "Usage",
    "ask_all",
    "ask_on_terminal",
    "before_each_attempt",
    "blocked_loops",
    "calls_run_again",
    "cancel",
    "cancel_if_overdue",
    "cause_chain",
    "changed_names",
    "checked_config",
    "checkpoint",
    "choices_in",
    "choices_of",
    "complete",
    "contrast",
    "current_execution_id",
    "current_scope",
    "current_task",
    "describe_changes",
    "describe_error",
    "dollars",
    "execution_view",
    "find_execution",
    "find_flow",
    "flow",
    "flow_body",
    "gather",
    "give_answer",
    "handle_or_raise",
    "has_terminal",
    "idempotency_key",
    "is_flow_loaded",
    "is_on_own_loop",
    "is_under_limit",
    "key_after_export",
    "load_module",
    "log",
    "make_question",
    "message_of",
    "model_seconds",
    "moment",
    "name_tasks_on",
    "note_tokens",
    "on_new_loop",
    "only_importing",
    "ordering",
    "pending_waits",
    "perform",
    "permit_unrecorded",
    "priced",
    "queue_replay",
    "read_question",
    "rebuild_error",
    "recorded_events",
    "recover",
    "refuse_in_child_process",
    "resolve",
    "resume_all",
    "running_loop",
    "scheduled_execution",
    "send_message",
    "sleep",
    "status_of",
    "tidy_unhandled_logs",
    "timeouts_paused",
    "usage_in_words",
    "wait",
    "wake",
    "with_retries",
    "without_answers",
]
