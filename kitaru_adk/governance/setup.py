"""A `Governance` plugin's settings, and the authority that they lead to."""

from dataclasses import dataclass, field

from kitaru_adk.governance.authority import Authority, LocalAuthority
from kitaru_adk.governance.decisions import Decider
from kitaru_adk.governance.evidence.log import EvidenceLog
from kitaru_adk.governance.policy import Policy
from kitaru_adk.runtime import Scope, current_scope
from kitaru_adk.settings import StoreLocation
from kitaru_adk.store import Store, open_store
from kitaru_adk.store.records import Lease


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The checked arguments of a `Governance`, which the gates of all its runs share."""

    policy: Policy
    deciders: list[Decider]
    signer: Authority | None
    vault: bool
    store: StoreLocation | None
    fail_open: bool
    hold_seconds: float
    _logs: dict[Store, EvidenceLog] = field(default_factory=dict)

    def open_store(self) -> Store:
        """In a flow, the flow's own unless another was chosen."""
        scope = current_scope()
        return scope.journal.store if scope and self.store is None else open_store(self.store)

    def lease(self, store: Store, scope: Scope | None) -> Lease | None:
        """That of a recorded call's execution, if the authority shares its store."""
        return scope.journal.lease if scope and self.signer is None and scope.journal.store is store else None

    def authority(self, store: Store, scope: Scope | None = None) -> Authority:
        if self.signer is not None:
            return self.signer
        if store not in self._logs:
            self._logs.clear()
        log = self._logs.get(store) or self._logs.setdefault(
            store, EvidenceLog(store, vault=self.vault, assurance="same-process")
        )
        return LocalAuthority(store, self.policy, log, lease=self.lease(store, scope))
