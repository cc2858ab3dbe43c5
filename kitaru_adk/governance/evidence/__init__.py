"""A signed hash chain of what the gate decided and saw. `docs/guides/governance/evidence.md` describes the format."""

from kitaru_adk.governance.evidence.archive import Evidence
from kitaru_adk.governance.evidence.records import EvidenceError
from kitaru_adk.governance.evidence.vault import Opening
from kitaru_adk.governance.evidence.verifier import Verification, verify

__all__ = ["Evidence", "EvidenceError", "Opening", "Verification", "verify"]
