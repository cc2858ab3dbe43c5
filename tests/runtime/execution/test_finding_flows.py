"""An execution is started by a script that has since exited, and continued by a process that never imported it."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, KitaruStateError, flow, recover, wait
from tests.client.retention.parts import sql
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
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(SCRIPT.format(shop=shop) + ending)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def finish(*exec_ids):
    return in_child(lambda: [answer(KitaruClient().executions, exec_id, None).result for exec_id in exec_ids])


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.parametrize("ending", [GUARDED, "scripted.run()", "asyncio.run(scripted.run_async())"])
def test_a_script_is_found_again_and_starts_nothing_more(ending, executions):
    write("app/my-script.py", ending)
    python("app/my-script.py")
    assert finish(executions.latest().exec_id) == [(True, "north", "north")]
    assert len(executions.list()) == 1


@pytest.mark.costly
def test_a_module_that_its_package_imports_is_found_again():
    Path("shop").mkdir()
    Path("shop/flows.py").write_text("from .rates import RATE\n" + SCRIPT.format(shop="north"))
    Path("shop/rates.py").write_text("RATE = 1")
    Path("shop/__init__.py").write_text("from .flows import start")
    python("-c", "import shop; shop.start.run()")
    assert finish("north") == [(True, "north", "north")]


@pytest.mark.costly
def test_flows_of_one_name_in_two_scripts_are_not_confused():
    for shop in ("north", "south"):
        write(f"{shop}/main.py", GUARDED, shop)
        python(f"{shop}/main.py")
    assert finish("north", "south") == [(True, "north", "north"), (True, "south", "south")]


@pytest.mark.costly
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


@pytest.mark.costly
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


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.parametrize("path", ["main.py", "app/main.py"])
def test_the_new_release_continues_what_the_old_one_began(path, monkeypatch):
    for release in ("old", "new"):
        Path(release).mkdir()
        write(f"{release}/{path}", GUARDED, release)
    python(f"old/{path}")
    monkeypatch.chdir("new")
    assert finish("old") == [(True, "old", "new")]


@pytest.mark.costly
def test_another_programs_file_of_the_same_name_is_not_run():
    write("app/main.py", GUARDED)
    python("app/main.py")
    Path("main.py").write_text("import kitaru_adk\nraise SystemExit('scripted_otherwise')")
    assert finish("north") == [(True, "north", "north")]


def deploy(folder, shop, project=None):
    write(f"{folder}/main.py", GUARDED, shop)
    if project:
        Path(folder, "pyproject.toml").write_text(f'[project]\nname = "{project}"')


def begin(folder, store=None):
    """With a `store`, the execution is left as format 1 recorded it."""
    in_child(lambda: runpy.run_path(f"{folder}/main.py", run_name="__main__") and None)
    if store:
        reference = json.dumps({"module": "main", "file": str(Path(folder, "main.py").resolve())})
        sql(store, f"UPDATE executions SET reference = '{reference}'")


def continued(*, loads=False):
    """Whose code finishes the execution in the working directory, or the refusal."""

    def resume():
        if loads:
            runpy.run_path("main.py", run_name="main")
        try:
            return executions.resume("first").result[2]
        except KitaruStateError as error:
            return str(error)

    executions = KitaruClient().executions
    for pending in executions.pending_waits("first"):
        executions.input("first", wait=pending.wait_id, value=None)
    return in_child(resume)


@pytest.mark.parametrize("loads", [False, True])
@pytest.mark.parametrize(
    ("own", "other", "names"),
    [
        ("shop", "blog", (None, None)),
        ("project_1", "project_2", (None, None)),
        ("shop/releases/1", "blog/releases/2", (None, None)),
        ("v1", "v2", ("shop", "blog")),
    ],
)
def test_another_projects_flow_of_the_same_name_is_never_run(own, other, names, loads, monkeypatch):
    deploy(own, "first", names[0])
    deploy(other, "second", names[1])
    begin(own)
    home = Path(own).resolve()
    monkeypatch.chdir(other)
    home.rename(home.with_name("away"))
    assert "not known to be the same project's" in continued(loads=loads)
    home.with_name("away").rename(home)
    assert continued(loads=loads) == "first"


def test_two_programs_of_one_project_are_not_confused(monkeypatch):
    Path("pyproject.toml").write_text('[project]\nname = "all"')
    deploy("shop", "first")
    deploy("blog", "second")
    begin("shop")
    monkeypatch.chdir("blog")
    assert continued() == "first"


def test_another_project_at_the_same_path_is_refused_also_by_recover(monkeypatch):
    def recovered():
        return [handle.status for handle in recover(runpy.run_path("main.py", run_name="main")["scripted"])]

    deploy("app", "first", "shop")
    begin("app")
    deploy("app", "second", "blog")
    monkeypatch.chdir("app")
    assert "(project shop)" in continued()
    assert in_child(recovered) == ["waiting"]


def test_a_file_of_the_same_name_is_not_even_imported_when_the_executions_own_is_gone(monkeypatch):
    deploy("shop", "first")
    begin("shop")
    shutil.rmtree("shop")
    Path("blog").mkdir()
    monkeypatch.chdir("blog")
    Path("main.py").write_text("open('imported', 'w')")
    assert "same project" in continued() and not Path("imported").exists()


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "project", "is_removed"),
    [
        ("releases/1", "releases/2", None, True),
        ("shop-1.4.0", "shop-1.5.0rc1", None, False),
        ("shop/2025-03-01T10-00-00Z", "shop/3fa9c1e", None, True),
        ("checkout", "elsewhere", "shop", False),
    ],
)
def test_a_new_release_is_known_by_its_folder_or_its_name(
    old, new, project, is_removed, is_format_1, store, monkeypatch
):
    deploy(old, "first", project)
    deploy(new, "second", project)
    begin(old, store if is_format_1 else None)
    if is_removed:
        shutil.rmtree(old)
    monkeypatch.chdir(new)
    assert continued() == "second"


@pytest.mark.sqlite
def test_a_project_that_is_moved_with_its_store_goes_on(monkeypatch):
    monkeypatch.setenv("KITARU_ADK_STORE", ".kitaru/store.db")
    deploy("shop", "first")
    monkeypatch.chdir("shop")
    begin(".")
    Path.cwd().rename(Path.cwd().with_name("webshop"))
    assert continued() == "first"
