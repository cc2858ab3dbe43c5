"""What every command's text keeps to, on a terminal and in a pipe."""

import io
import sys

import pytest
from rich.text import Text

from kitaru_adk.cli.display import layout
from kitaru_adk.cli.output import Output


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "20")

    def show(lines, on=io.StringIO):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stdout := on())
            Output(as_json=False).item(dict, lambda: lines)
        return stdout.getvalue()

    return show


def test_markup_stays_text_and_control_characters_are_spelled_out(shown):
    text = "[red]:smile:\r\x07\x1b[2J\n\u202e"
    lines = [text, layout.styled(text, "red"), layout.joined(text), *layout.table([[text]])]
    assert shown(lines).splitlines() == [r"[red]:smile:\r\x07\x1b[2J\n\u202e"] * 4
    assert shown([Text("\x1b[2J")]) == "\\x1b[2J\n"


def test_a_narrow_terminal_neither_wraps_nor_cuts_a_line(shown):
    command = "kitaru-adk executions resume " + "long-id " * 40 + "end"
    assert shown([command, *layout.table([["a", command]])], Terminal) == f"{command}\na  {command}\n"


def test_a_table_aligns_wide_letters_and_one_long_cell_moves_only_its_own_row(shown):
    assert shown(layout.table([["日本", "", "1", ""], ["a", "", "200", "x"]], right={2})) == "日本    1\na     200  x\n"
    assert shown(layout.table([["a" * 99, "1"], ["b", "2"]])) == f"{'a' * 99}  1\n{'b':60}  2\n"


def test_colour_is_for_terminals_that_want_it(shown, monkeypatch):
    lines = [layout.styled("failed", "red")]
    assert shown(lines, Terminal) == "\x1b[31mfailed\x1b[0m\n"
    assert shown(lines) == "failed\n"
    monkeypatch.setenv("NO_COLOR", "1")
    assert shown(lines, Terminal) == "failed\n"
