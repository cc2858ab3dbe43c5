"""Each command's JSON keeps every field of `json.txt`. A new field may be added there; none may go."""

import shlex
from pathlib import Path

from tests.cli.terminal import cli
from tests.release.conftest import FORMAT_1

AGENT = Path(__file__).parents[2] / "examples/refund_agent"
FREE_FORM = {
    "result",
    "metadata",
    "schema",
    "args",
    "content",
    "old",
    "new",
    "kinds",
    "by_flow",
    "arguments",
    "value",
    "state",
}
"""Their keys are the user's."""


def fields(value, path=""):
    """The path and type of everything in it."""
    if isinstance(value, dict) and path.rpartition(".")[2] not in FREE_FORM:
        return {field for name, item in value.items() for field in fields(item, f"{path}.{name}")}
    if isinstance(value, list) and value:
        return {field for item in value for field in fields(item, f"{path}[]")}
    return {f"{path[1:]}:{'null' if value is None else type(value).__name__}"}


def commands(approval):
    return [
        "executions list",
        "executions get failed",
        "executions get parked",
        "executions get nothing",
        "executions diff completed failed",
        "executions input parked --value true",
        "executions resume parked",
        "executions retry failed",
        "executions replay completed",
        "executions export completed --to completed.gz",
        "executions delete completed",
        "executions import completed.gz",
        "executions cancel crashed",
        "approvals list",
        f"approvals show {approval}",
        f"approvals approve {approval}",
        "executions recover",
        "policy check policy.yaml",
        "evidence keys --to keys.json",
        "evidence export governed --to run.zip",
        f"evidence verify {FORMAT_1}/evidence.zip --trust {FORMAT_1}/evidence-keys.json",
        "evidence last",
        "evidence reveal governed",
        "evidence erase governed",
        "executions prune --older-than 0s --yes",
        "store check",
        f"run {AGENT} 'Refund A-17'",
        f"backtest {AGENT}",
        "executions evalset --flow agent_folder --to set.json",
    ]


def test_each_commands_json_has_the_released_fields(released, client):
    approval = client.executions.get("asking").pending_wait.metadata["approval_id"]
    found = {}
    for words in commands(approval):
        output = cli(*shlex.split(words), "-o", "json").json
        found.setdefault(output.pop("command"), set()).update(fields(output))
    lines = [f"{command} {field}" for command in sorted(found) for field in sorted(found[command])]
    Path("json.txt").write_text("\n".join([*lines, ""]))  # to copy, when a field is added
    assert lines == Path(__file__).with_name("json.txt").read_text().splitlines()
