"""The manual's examples run, its links lead somewhere, and it names all that is public."""

import re
from pathlib import Path

import pytest

import kitaru_adk
from tests.examples import scripts

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_as_one_script(page, tmp_path, monkeypatch):
    monkeypatch.delenv("KITARU_ADK_STORE")
    script = tmp_path / "example.py"
    script.write_text("\n".join(python_blocks(page)))
    done = scripts.run_in_new_python(script) if page.name == "README.md" else scripts.run(script)
    assert done.code == 0, done.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_the_reference_names_all_that_is_public():
    reference = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in kitaru_adk.__all__ if not re.search(rf"[`@]{name}\b", reference)] == []


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/internals/architecture.md").read_text())
    assert names
    assert [name for name in names if not (ROOT / "kitaru_adk" / name).exists()] == []
