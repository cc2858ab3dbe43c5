"""What a policy said of an execution's calls, from the evidence in its store. Signatures are not checked here."""

import collections
from dataclasses import dataclass
from typing import Any

import orjson

from kitaru_adk.store import Store
from kitaru_adk.store.records import CheckpointRecord, ExecutionRecord


@dataclass(frozen=True)
class Verdict:
    word: str
    rules: list[str]
    is_about_result: bool
    approval_id: str | None


class Verdicts:
    def __init__(self, store: Store, execution: ExecutionRecord) -> None:
        self._execution = execution
        self._records: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
        for record in map(orjson.loads, store.executions.verdicts(execution.exec_id)):
            if record["kind"] == "decision" or record["rules"]:
                self._records[record["key"]].append(record)

    def of(self, call: CheckpointRecord) -> list[Verdict]:
        """Oldest first. A call is judged before each try, and again once its approval is answered."""
        key = self._execution.call_key(call.slot)
        return [verdict for record in self._records.get(key, ()) if (verdict := _verdict(record))]

    def remark_on(self, call: CheckpointRecord) -> str | None:
        """The last word that was more than a plain yes."""
        return next((verdict.word for verdict in reversed(self.of(call)) if verdict.word != "allowed"), None)


def _verdict(record: dict[str, Any]) -> Verdict | None:
    rules, approval_id = record["rules"], record.get("approval_id")
    said = {rule["verdict"] for rule in rules}
    is_masked, is_about_result = any(rule["masked"] for rule in rules), record["kind"] == "outcome"
    if is_about_result:
        is_withheld = any(rule["verdict"] in ("deny", "ask") and not rule["masked"] for rule in rules)
        word = "withheld" if is_withheld else "masked" if is_masked else "flagged" if "flag" in said else None
    elif record["verdict"] in ("deny", "ask"):
        word = "denied" if record["verdict"] == "deny" else "asked"
    else:
        word = "approved" if approval_id else "masked" if is_masked else "flagged" if "flag" in said else "allowed"
    names = [rule["rule"] for rule in rules if rule["rule"]]
    return None if word is None else Verdict(word, names, is_about_result, approval_id)
