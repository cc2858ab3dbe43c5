"""Slots and keys are the same in every release, or no stored execution could go on or be replayed."""

from kitaru_adk import configure
from kitaru_adk.store import open_store
from tests.release import shop

PINNED = [
    ("keep", "54bcea6cc23aaefd", "87fb36b3914736086e142feaa22bada5a8123c38a5c46f2b48e1fac225e44741"),
    ("shop", "3806017bcfc1be0c", "5213a5799a4d78ec0b3611c5e13b3315d044344424f0169f29146315268cb424"),
    ("scripted", "8228aafa7f8fd7c9", "8f83fa50fc052d45006faf99b5e602b01624a87e943ef4fa7a9a6d7a20d9df7b"),
    ("look_up", "4953227918b685de", "ba3c2e3da293abfea8315dd4f1a1b0a7e713a0668a75e625b9832d9e4e878d49"),
    ("shop", "3806017bcfc1be0c", "88302deefcfa134db4e34ff026a510f99968024e23eedfe6dd8af698bb4cffc5"),
]


def slots_and_keys(exec_id):
    executions = open_store().executions
    return [(call.name, call.slot, call.key) for call in executions.checkpoints(executions.get(exec_id).number)]


def test_a_few_slots_and_keys_are_these():
    configure(secret_state_keys=["token"])
    values = shop.every_type.run(shop.VALUES).exec_id
    calls = shop.shop_refund.run().exec_id
    turn = shop.shop_refund.run(strategy="runner_call").exec_id
    assert slots_and_keys(values) + slots_and_keys(calls)[:3] + slots_and_keys(turn)[:1] == PINNED
