"""A feature whose extra is missing says which to install, and the package declares what it imports."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.cli.terminal import cli
from tests.support.servers import free_port

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

FILES = {
    "condition.yaml": "rules: [{id: big, tool: refund, when: args.amount > 100, action: deny}]",
    "pii.yaml": "pii: {results: mask}",
    "jobs.py": "from kitaru_adk import flow\n\n@flow\ndef job(): ...",
}
FEATURES = [
    ("dashboard", "uvicorn", "dashboard --port 0"),
    ("governance", "cel_expr_python", "policy check condition.yaml"),
    ("governance", "phonenumbers", "policy check pii.yaml"),
    ("postgres", "psycopg", "executions list --store postgresql://127.0.0.1:{port}/absent"),
    ("temporal", "temporalio", "worker jobs.py --temporal 127.0.0.1:{port}"),
]
# Each imports its extra's libraries at the top, and an earlier test may have loaded it.
OPTIONAL_PACKAGES = (
    "kitaru_adk.dashboard",
    "kitaru_adk.store.postgres",
    "kitaru_adk.temporal",
    "kitaru_adk.workers.temporal",
)
DISTRIBUTIONS = {
    "cel_expr_python": "cel-expr-python",
    "opentelemetry": "opentelemetry-api",
    "phonenumbers": "phonenumberslite",
    "yaml": "pyyaml",
}


@pytest.mark.parametrize(("extra", "library", "command"), FEATURES, ids=[library for _, library, _ in FEATURES])
def test_a_feature_without_its_extra_says_what_to_install(extra, library, command):
    def uninstall():
        for name in [name for name in sys.modules if name.startswith((*OPTIONAL_PACKAGES, f"{library}."))]:
            del sys.modules[name]
        sys.modules[library] = None

    for name, text in FILES.items():
        Path(name).write_text(text)
    run = cli(*command.format(port=free_port()).split(), "-o", "json", prepare=uninstall)
    assert run.code == 2
    assert f"pip install -e '.[{extra}]'" in run.json["error"]["message"]
    assert f"pip install 'kitaru-adk[{extra}] @ URL'" in run.json["error"]["message"]
    assert distribution(library) in names(PROJECT["optional-dependencies"][extra])


@pytest.mark.costly
def test_the_package_declares_what_it_imports_and_no_more():
    declared = names(PROJECT["dependencies"])
    for extra, _, _ in FEATURES:
        declared |= names(PROJECT["optional-dependencies"][extra])
    imported = {distribution(module) for module in imports() if module.split(".")[0] not in sys.stdlib_module_names}
    # Starlette imports python-multipart to read the dashboard's forms.
    assert imported - {"kitaru-adk"} == declared - {"python-multipart"}


def imports():
    for path in (ROOT / "kitaru_adk").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distribution(module):
    first, *rest = module.replace("google.protobuf", "protobuf").split(".")
    return f"google-{rest[0]}" if first == "google" else DISTRIBUTIONS.get(first, first.replace("_", "-"))


def names(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
