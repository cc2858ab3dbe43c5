"""What the ADK layer keeps for as long as one attempt lives."""

import threading

from kitaru_adk.adk.aborting import ModelAborter
from kitaru_adk.adk.model_inputs import ModelInputs
from kitaru_adk.adk.sessions.registry import Sessions
from kitaru_adk.runtime import Scope

_making = threading.Lock()


class ADKState:
    def __init__(self, root: Scope) -> None:
        self.sessions = Sessions(root)
        self.model_inputs = ModelInputs(root)
        self.aborter = ModelAborter()
        self.decided_here: set[str | None] = {None}
        """The calls, by their own id and by that of ADK's request, that were approved or denied in this execution."""


def adk_state(scope: Scope) -> ADKState:
    root = scope.root
    if root.adk_state is None:
        with _making:
            root.adk_state = root.adk_state or ADKState(root)
    state: ADKState = root.adk_state
    return state
