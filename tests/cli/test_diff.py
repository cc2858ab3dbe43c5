import pytest

from kitaru_adk import checkpoint, flow
from tests.adk.turn.shop import Shop
from tests.cli.terminal import executions


@pytest.mark.both_stores
def test_a_replay_is_shown_against_its_source(store):
    shop = Shop(None, cost_calculator=lambda usage: usage.total_tokens / 1000)
    shop.run("pay now")
    shop.agent.instruction = "Serve with a smile."
    shop.visit.with_options(exec_id="y").replay("x")
    shown = executions("diff", "x", "y")
    lines = [" ".join(line.split()) for line in shown.out.splitlines()]
    assert shown.code == 0 and "First difference: model model" in shown.out and 'B  "Serve with a smile.' in shown.out
    assert {"= pay tool reused in B", "~ model model instruction changed", "B reused 1 0 $0.0000"} <= set(lines)
    item = executions("diff", "x", "y", "-o", "json").json["item"]
    assert [row["match"] for row in item["rows"]] == ["same", "changed", "same", "changed"]
    assert [change["what"] for change in item["parting"]["changes"]] == ["instruction"]
    assert item["b"]["spent"]["cost_usd"] == pytest.approx(item["b"]["spent"]["tokens"] / 1000)


def test_long_equal_runs_are_folded_and_text_stays_text():
    echo = checkpoint(lambda value: value, name="echo")

    def run(exec_id, last):
        flow(lambda: [echo(value) for value in (*range(50), last)], name="job").with_options(exec_id=exec_id).run()

    run("a", {})
    run("b", {"note": "\x1b[2J[red]"})
    shown = executions("diff", "a", "b").out
    assert "… 48 more" in shown and "\x1b" not in shown and "[red]" in shown and "COST" not in shown
    [change, _] = executions("diff", "a", "b", "-o", "json").json["item"]["parting"]["changes"]
    assert change == {"what": "argument 'value'", "path": ".note", "new": "\x1b[2J[red]"}
    assert "They do not differ." in executions("diff", "a", "a").out
    assert executions("diff", "a", "missing").code == 1
