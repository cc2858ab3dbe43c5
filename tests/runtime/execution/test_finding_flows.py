"""An execution is started by a script that has since exited, and continued by a process that never imported it."""

import subprocess
import sys
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, KitaruStateError, flow, wait
from tests.runtime.steps import answer
from tests.support.processes import in_child

pytestmark = pytest.mark.both_stores(on_request=True)

SCRIPT = """
import asyncio, dataclasses
from kitaru_adk import checkpoint, flow, wait

@dataclasses.dataclass
class Order:
    shop: str

@checkpoint
def look_up() -> Order:
    return Order({shop!r})

@flow
def scripted():
    order = look_up()
    wait()
    return isinstance(order, Order), order.shop, {shop!r}

start = scripted.with_options(exec_id={shop!r})
"""
GUARDED = "if __name__ == '__main__':\n    start.run()"


def write(path, ending="", shop="north"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(SCRIPT.format(shop=shop) + ending)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def finish(*exec_ids):
    return in_child(lambda: [answer(KitaruClient().executions, exec_id, None).result for exec_id in exec_ids])


@pytest.mark.parametrize("ending", [GUARDED, "scripted.run()", "asyncio.run(scripted.run_async())"])
def test_a_script_is_found_again_and_starts_nothing_more(ending, executions):
    write("app/my-script.py", ending)
    python("app/my-script.py")
    assert finish(executions.latest().exec_id) == [(True, "north", "north")]
    assert len(executions.list()) == 1


def test_a_module_that_its_package_imports_is_found_again():
    Path("shop").mkdir()
    Path("shop/flows.py").write_text("from .rates import RATE\n" + SCRIPT.format(shop="north"))
    Path("shop/rates.py").write_text("RATE = 1")
    Path("shop/__init__.py").write_text("from .flows import start")
    python("-c", "import shop; shop.start.run()")
    assert finish("north") == [(True, "north", "north")]


def test_flows_of_one_name_in_two_scripts_are_not_confused():
    for shop in ("north", "south"):
        write(f"{shop}/main.py", GUARDED, shop)
        python(f"{shop}/main.py")
    assert finish("north", "south") == [(True, "north", "north"), (True, "south", "south")]


def test_a_flow_that_cannot_be_loaded_says_why_and_loses_nothing(executions):
    write("app/main.py", GUARDED)
    python("app/main.py")

    def refusal():
        with pytest.raises(KitaruStateError) as caught:
            KitaruClient().executions.resume("north")
        return str(caught.value)

    Path("app/main.py").write_text("1 / 0")
    assert "ZeroDivisionError" in in_child(refusal)
    Path("app/main.py").write_text("")
    assert "aliases=['scripted']" in in_child(refusal)
    write("app/moved.py")
    Path("app/main.py").write_text("from moved import *")
    assert finish("north")[0][1:] == ("north", "north")


def test_a_renamed_flow_is_found_by_its_alias(executions):
    exec_id = in_child(lambda: flow(name="former")(lambda: wait()).run().exec_id)
    flow(name="present", aliases=["former"])(lambda: ("present", wait()))
    assert answer(executions, exec_id, 1).result == ("present", 1)


def test_running_a_flow_loads_nothing_of_google():
    program = """
import sys
before = set(sys.modules)
import kitaru_adk
kitaru_adk.flow(name="job")(lambda: 1).run()
kitaru_adk.KitaruClient().executions.list()
print([name for name in sys.modules.keys() - before if name.partition(".")[0] == "google"])
"""
    assert python("-c", program) == "[]\n"


@pytest.mark.parametrize("path", ["main.py", "app/main.py"])
def test_the_new_release_continues_what_the_old_one_began(path, monkeypatch):
    for release in ("old", "new"):
        Path(release).mkdir()
        write(f"{release}/{path}", GUARDED, release)
    python(f"old/{path}")
    monkeypatch.chdir("new")
    assert finish("old") == [(True, "old", "new")]


def test_another_programs_file_of_the_same_name_is_not_run():
    write("app/main.py", GUARDED)
    python("app/main.py")
    Path("main.py").write_text("import kitaru_adk\nraise SystemExit('scripted_otherwise')")
    assert finish("north") == [(True, "north", "north")]
