from tests.cli.terminal import executions
from tests.governance.gate.desk import clerk
from tests.governance.gate.test_denials import NO_MODEL, turn


def test_a_denied_call_is_shown_with_its_reason_and_not_as_having_run():
    turn(clerk, NO_MODEL).run()
    [row] = [line for line in executions("get", "x").out.splitlines() if "└─ clerk" in line]
    assert "denied" in row
    assert row.endswith("  No.")
