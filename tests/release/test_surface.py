"""The public surface is deliberate. A line of `surface.txt` may be added, or gain an optional argument; none may go."""

from pathlib import Path

from tests.release import surface


def test_the_names_signatures_commands_and_routes_are_the_released_ones():
    assert list(surface.lines()) == Path(__file__).with_name("surface.txt").read_text().splitlines()
