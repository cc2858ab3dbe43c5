"""`kitaru-adk worker`: what it loads, and what it refuses."""

import json
from pathlib import Path

import pytest

from kitaru_adk import KitaruClient, flow
from tests.cli.terminal import cli
from tests.support.processes import wait_until

GREET = "from kitaru_adk import flow\n\n@flow\ndef greet(name):\n    return f'Hello, {name}.'\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def submit_greeting(**options):
    return flow(name="greet")(lambda name: None).with_options(**options).submit("Ann")


@pytest.mark.parametrize(
    "targets", [["app/jobs.py"], ["app.jobs"], ["app/"], ["app", "app/jobs.py", "app.greetings"]], ids=" ".join
)
def test_a_module_is_named_by_its_path_or_its_name(fleet, targets):
    imports = "from .greetings import greet\n"
    write({"app/__init__.py": imports, "app/jobs.py": imports, "app/greetings.py": GREET})
    fleet.start(modules=targets)
    assert submit_greeting().wait(timeout=15) == "Hello, Ann."


@pytest.mark.parametrize("start", ["greet.run('Bo')", "greet.submit('Bo')", "asyncio.run(greet.run_async('Bo'))"])
def test_a_script_that_starts_a_flow_when_imported_starts_none(fleet, client, start):
    write({"scripts/my script.py": f"import asyncio\n{GREET}\n{start}\n"})
    worker = fleet.start(modules=["scripts/my script.py"])
    assert submit_greeting().wait(timeout=15) == "Hello, Ann."
    assert len(client.executions.list()) == 1
    assert "starts a flow when it is imported" in worker.log


@pytest.mark.parametrize(("options", "used"), [([], "own.db"), (["--store", "given.db"], "given.db")])
def test_the_store_is_the_command_lines_else_the_one_that_the_module_configures(fleet, options, used):
    write({"jobs.py": f"import kitaru_adk\nkitaru_adk.configure(store='own.db')\n{GREET}"})
    fleet.start(*options, modules=["jobs.py"])
    submit_greeting(store=used).wait(timeout=15)
    assert KitaruClient(used).executions.latest().result == "Hello, Ann."


def test_its_announcement_can_be_json(fleet, store):
    write({"jobs.py": GREET})
    worker = fleet.start("-o", "json", modules=["jobs"])
    wait_until(lambda: worker.log.endswith("\n}\n"))
    facts = {"flows": ["greet"], "store": str(store), "temporal": None, "concurrency": 10}
    assert json.loads(worker.log) == {"command": "worker", "item": facts}


@pytest.mark.parametrize(
    ("words", "files", "message"),
    [
        ([], {}, "Missing argument"),
        (["jobs.py"], {}, "neither a Python file nor a module"),
        (["app.jobs"], {}, "neither a Python file nor a module"),
        ([""], {}, "neither a Python file nor a module"),
        (["jobs.py"], {"jobs.py": "answer = 42"}, "jobs.py has no flow"),
        (["jobs"], {"jobs.py": "\nimport nowhere"}, "jobs.py:2: ModuleNotFoundError: No module named 'nowhere'"),
        (["app.jobs"], {"app/__init__.py": "import nowhere"}, "No module named 'nowhere'"),
        (["jobs.py"], {"jobs.py": "def"}, "SyntaxError"),
        (["jobs.py"], {"jobs.py": "raise SystemExit(0)"}, "SystemExit"),
        (["app.jobs"], {"app/__init__.py": f"{GREET}\ngreet.run('Bo')"}, "The package of app.jobs starts a flow"),
        (["a/jobs.py", "b/jobs.py"], {"a/jobs.py": GREET, "b/jobs.py": GREET}, "Two flows go by the name 'greet'"),
        (["jobs.py", "--concurrency", "0"], {"jobs.py": GREET}, "--concurrency"),
        (["jobs.py", "--temporal", " "], {"jobs.py": GREET}, "--temporal must be a non-blank"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(words, files, message):
    write(files)
    done = cli("worker", *words)
    assert done.code == 2 and message in done.err, done.err
