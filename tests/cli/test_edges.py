import io
import sys

from kitaru_adk import flow, wait
from tests.cli.terminal import executions


@flow(name="cli_quitter")
def quitter():
    sys.exit(wait())


def test_a_flow_that_exits_is_a_failure_and_the_value_can_come_from_standard_input():
    exec_id = quitter.run().exec_id

    def type_zero():
        sys.stdin = io.StringIO("0")

    run = executions("input", exec_id[:6], "--value", "-", "--resume", "-o", "json", prepare=type_zero)
    assert run.code == 1
    assert "sys.exit(0)" in run.json["error"]["message"]


def test_recover_fails_when_a_flow_cannot_be_loaded(tmp_path):
    script = tmp_path / "gone.py"
    script.write_text("from kitaru_adk import flow, wait\n@flow\ndef gone():\n    wait()\n")

    def start():
        sys.path.insert(0, str(tmp_path))
        __import__("gone").gone.with_options(exec_id="g").run()

    assert executions("input", "g", "--value", "null", prepare=start).code == 0
    script.write_text("import a_module_that_is_missing")
    run = executions("recover")
    assert run.code == 1
    assert "a_module_that_is_missing" in run.err
