"""What import-linter cannot see of the layers."""

import ast
from pathlib import Path

import pytest

import kitaru_adk

SOURCE = Path(kitaru_adk.__file__).parent


@pytest.mark.costly
def test_only_the_runtime_reaches_from_a_scope_into_its_attempt():
    reaching = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if SOURCE / "runtime" not in path.parents
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "attempt" and ast.unparse(node.value).endswith("scope")
    ]
    assert reaching == []
