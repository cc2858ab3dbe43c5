import pytest
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruExecutionError, checkpoint, flow, gather, wait
from kitaru_adk.cli import main
from kitaru_adk.testing import ScriptedModel
from tests.runtime.children.family import break_bank, children_of, pay, pay_all, pay_one_by_one, work_off

pytestmark = pytest.mark.both_stores(on_request=True)


def finished(parent, *args):
    try:
        parent.with_options(exec_id="source").run(*args)
    except KitaruExecutionError:
        assert children_of("source")[-1].status == "failed"
    work_off()


def charges(ledger):
    return [call for call in ledger.calls if call != "parent"]


def test_an_unchanged_replay_replays_each_child_and_runs_nothing(ledger):
    finished(pay_all, [1, 2])
    replay = pay_all.replay("source", flow_overrides={"numbers": [2, 1]})

    assert replay.get() == [20, 10] and charges(ledger) == ["charge 1", "charge 2"]
    sources = [child.original_exec_id for child in children_of(replay.exec_id)]
    assert sources[::-1] == [child.exec_id for child in children_of("source")]


def test_a_new_prompt_in_a_child_is_tried_and_what_follows_it_asks(executions, ledger):
    agent = Agent(name="writer", model=ScriptedModel(["old"]))

    @flow
    def write(topic):
        runner = KitaruADKRunner(InMemoryRunner(agent=agent, app_name="news"))
        return runner.run_sync(ADKRunRequest(user_id="u", session_id="s", message=topic)).final_text

    @checkpoint
    def publish(text):
        ledger.note(text)

    @flow
    def paper(edition):
        publish(write.with_options(exec_id="writing").submit("ants").get())

    finished(paper, 1)
    agent.instruction, agent.model = "Be brief.", ScriptedModel(["new"])
    replay = paper.replay("source", flow_overrides={"edition": 2})

    [child] = children_of(replay.exec_id)
    assert (child.original_exec_id, child.result) == ("writing", "new")
    assert executions.get(replay.exec_id).pending_wait.name == "publish" and ledger.calls == ["old"]


@pytest.fixture
def changing(ledger):
    amounts = [1]

    @checkpoint
    def send(amount):
        return ledger.note(f"send {amount}") * amount

    @flow
    def sender():
        return send(amounts[0])

    @flow
    def batch():
        return gather(*[sender.submit() for _ in amounts])

    finished(batch)
    amounts[:] = [2, 2]  # the first child's call changes, and the second child is new
    return batch


def test_a_childs_acting_call_asks_as_its_parents_would(changing, executions, ledger):
    replay = changing.replay("source")
    assert replay.status == "waiting" and ledger.calls == ["send 1"]

    old, new = children_of(replay.exec_id)
    executions.input(old.exec_id, wait="send", value={"action": "reuse"})
    executions.input(new.exec_id, wait="send", value={"action": "retry"})
    assert replay.wait(10) == [1, 2] and ledger.calls == ["send 1", "send 2"]


@pytest.mark.parametrize("asked", [{"live": True}, {"live": ["send"]}, {"live": ["sender"]}, {"at": "sender"}])
def test_live_and_at_reach_into_children(asked, changing, ledger):
    assert changing.replay("source", **asked).status == "completed"
    assert ledger.counts["send 2"] == 2


def test_a_dry_run_names_the_childs_call_and_leaves_no_child(changing, executions, ledger, capsys):
    dry = executions.replay("source", dry_run=True)

    assert dry.failure.message.startswith("The dry run stopped where checkpoint send() would run")
    assert dry.failure.message.endswith("(in flow sender()).")
    assert len(executions.list()) == 3 and ledger.calls == ["send 1"]
    with pytest.raises(SystemExit) as checked:
        main(["store", "check"])
    assert not checked.value.code, capsys.readouterr()


def test_an_unchanged_dry_run_completes_and_leaves_no_child(executions):
    finished(pay_all, [1, 2])
    dry = pay_all.replay("source", dry_run=True)
    assert dry.get() == [10, 20] and len(executions.list()) == 4


def test_a_repair_finishes_the_failed_child_once_and_starts_the_rest(executions, ledger):
    break_bank(2)
    finished(pay_one_by_one, [1, 2, 3])
    break_bank()
    replay = pay_one_by_one.replay("source")

    assert replay.get() == [10, 20, 30] and charges(ledger) == ["charge 1", "charge 2", "charge 2", "charge 3"]
    assert executions.get("source").taken_over_by == replay.exec_id
    assert [child.status for child in children_of("source")] == ["completed", "cancelled"]


def test_a_failed_child_of_a_completed_parent_is_not_repaired_unasked(ledger):
    @flow
    def tolerant():
        return len(gather(pay.submit(2), return_exceptions=True))

    break_bank(2)
    finished(tolerant)
    break_bank()
    assert tolerant.replay("source").status == "waiting" and ledger.calls == ["charge 2"]


def test_a_parent_follows_the_replay_that_took_its_child_over(executions):
    break_bank(2)
    finished(pay_all, [2])
    break_bank()
    executions.replay(children_of("source")[0].exec_id)
    assert executions.retry("source").result == [20]


def test_what_is_read_of_a_child_can_be_replaced():
    @flow
    def doubled():
        return 2 * pay.run(1).get() + wait(name="tip", expires_in=0, default=0)

    finished(doubled)
    assert doubled.replay("source", outputs={"pay.get": 4}).get() == 8
    with pytest.raises(KitaruExecutionError, match=r"pay\.get"):
        doubled.replay("source", outputs={"pay": 4})
