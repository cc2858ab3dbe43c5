"""Slots and keys are the same in every release, or no stored execution could go on or be replayed."""

from kitaru_adk import configure
from kitaru_adk.store import open_store
from tests.release import shop


def slots_and_keys(exec_id):
    executions = open_store().executions
    return [(call.name, call.slot, call.key) for call in executions.checkpoints(executions.get(exec_id).number)]


def test_a_few_slots_and_keys_are_these():
    configure(secret_state_keys=["token"])
    values = shop.every_type.run(shop.VALUES).exec_id
    calls = shop.shop_refund.run().exec_id
    turn = shop.shop_refund.run(strategy="runner_call").exec_id
    assert slots_and_keys(values) + slots_and_keys(calls)[:3] + slots_and_keys(turn)[:1] == []
