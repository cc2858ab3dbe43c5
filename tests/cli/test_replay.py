import pytest

from kitaru_adk import checkpoint, flow
from tests.cli.terminal import executions


@checkpoint(on_interrupt="ask")
def pay(amount):
    return amount


@flow(name="cli_payer")
def payer(amount):
    return pay(amount)


@pytest.mark.parametrize(
    ("options", "status"),
    [([], "waiting"), (["--live", "pay"], "completed"), (["--live-all"], "completed")],
)
def test_a_replay_asks_before_it_acts_again_unless_the_call_is_live(options, status):
    exec_id = payer.run(1).exec_id
    run = executions("replay", exec_id, "--flow-overrides", '{"amount": 2}', *options, "-o", "json")
    assert run.json["item"]["status"] == status
