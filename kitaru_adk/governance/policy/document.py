"""A YAML file as nodes that know their lines.

Scalars stay text until their key says what they are, so YAML's guesses (`no`, `010`, `1:30`) change no rule.
"""

import difflib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

import yaml

MAX_BYTES: Final = 256 * 1024
MAX_DEPTH: Final = 10
MAX_EXPANDED: Final = 4 * MAX_BYTES
"""Characters, with every alias written out."""


class Mistake(Exception):
    """Something wrong in a policy file, with its line."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(frozen=True)
class Node:
    """A YAML value with its line. Each method gives it as one type, or raises a `Mistake` that names `what` it is."""

    line: int
    value: "str | list[Node] | tuple[tuple[Node, Node], ...] | None"
    """A tuple holds a mapping's pairs."""
    size: int = 1

    def fields(self, what: str, known: Sequence[str]) -> "dict[str, Node]":
        if not isinstance(self.value, tuple):
            raise self._wrong(what, f"a mapping of `key: value` lines, with keys among {', '.join(known)}")
        fields: dict[str, Node] = {}
        for key, value in self.value:
            name = key.text("A key")
            if name not in known:
                raise Mistake(key.line, f"{what} has the unknown key {name[:60]!r}. {choices(name, known)}")
            if name in fields:
                raise Mistake(key.line, f"{what} has the key {name!r} twice. Merge the two, or remove one")
            fields[name] = value
        return fields

    def items(self, what: str) -> "list[Node]":
        if not isinstance(self.value, list):
            raise self._wrong(what, "a list, each item after a `- `, or [] for none")
        return self.value

    def one_or_more(self, what: str) -> "list[Node]":
        if self.value == []:
            raise Mistake(self.line, f"{what} is an empty list, which matches nothing. Add to it, or remove it")
        return self.value if isinstance(self.value, list) else [self]

    def text(self, what: str) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self._wrong(what, "text, in quotes if it starts with a bracket" if self.value else "text")
        if re.search("[\ud800-\udfff]", self.value):
            raise Mistake(self.line, f"{what} has an escape for half of a character. Write the character itself")
        return self.value.strip()

    def choice(self, what: str, known: Sequence[str]) -> str:
        if not isinstance(self.value, str) or self.value not in known:
            raise self._wrong(what, f"one of {', '.join(known)}")
        return self.value

    def number(self, what: str, unit: str = "a number") -> float:
        is_number = isinstance(self.value, str) and re.fullmatch(r"\d+(_\d+)*(\.\d+)?([eE][+-]?\d+)?", self.value)
        if not (is_number and 0 < (number := float(str(self.value))) < math.inf):
            raise self._wrong(what, f"{unit}, more than zero, written like 3600 or 2.5")
        return number

    def _wrong(self, what: str, wanted: str) -> Mistake:
        shapes = {list: "a list", tuple: "a mapping", type(None): "empty"}
        return Mistake(
            self.line, f"{what} must be {wanted}; it is {shapes.get(type(self.value)) or repr(self.value)[:60]}"
        )


def choices(given: str, known: Sequence[str]) -> str:
    """For an error about an unknown name: the nearest known one, or all of them."""
    close = difflib.get_close_matches(given.lower()[:60], known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are {', '.join(known)}"


def parse(data: bytes) -> Node:
    """The file's one document, or a `Mistake`."""
    try:
        events = yaml.parse(data, Loader=yaml.SafeLoader)
        roots = [_node(next(events), events, {}, 0) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    except yaml.reader.ReaderError as error:
        problem = "The file's encoding is neither UTF-8 nor UTF-16 with a BOM. Save it as UTF-8"
        if error.encoding == "unicode":  # it was decoded
            problem = f"The file has the control character U+{error.character:04X}. Remove it, or save it as UTF-8 text"
        before = (
            data.decode(errors="replace")[: error.position]
            if error.encoding == "unicode"
            else data[: error.position].decode(errors="replace")
        )
        raise Mistake(before.count("\n") + 1, problem) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        begun = error.context_mark
        context = f", {error.context} from line {begun.line + 1}" if begun and error.context else ""
        fix = "Check the indentation, and put quotes around a value that has `: ` or starts with a quote or a symbol"
        raise Mistake(
            mark.line + 1 if mark else 1, f"This is not valid YAML ({error.problem}{context}). {fix}"
        ) from None
    except (ValueError, OverflowError):  # from chr(), for an escape such as "\UFFFFFFFF"
        raise Mistake(1, "The file has a \\U escape that is no character. Put that value in single quotes") from None
    roots = [root for root in roots if root.value is not None]
    if not roots:
        raise Mistake(1, "The file is empty, or all comments. For a policy that allows everything, write `rules: []`")
    if len(roots) > 1:
        raise Mistake(roots[1].line, "A second YAML document starts here. Remove the `---` and merge the two")
    return roots[0]


def _node(event: Any, events: Iterator[Any], anchors: dict[str, Node], depth: int) -> Node:
    line = event.start_mark.line + 1
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise Mistake(line, f'YAML reads *{event.anchor} as an alias. Put a glob in quotes: "*{event.anchor}"')
        return anchors[str(event.anchor)]
    if event.tag is not None:  # `when: ! has(args.x)` would otherwise lose its negation
        raise Mistake(line, "YAML reads a leading ! as a tag, and a policy has none. Put the whole value in quotes")
    if depth > MAX_DEPTH:
        raise Mistake(line, f"The file is nested deeper than {MAX_DEPTH} levels, which no policy needs")
    if isinstance(event, yaml.ScalarEvent):
        is_null = event.style is None and event.value in ("", "~", "null", "Null", "NULL")
        node = Node(line, None if is_null else event.value, len(event.value) + 1)
    else:
        children, size = [], 1
        while not isinstance(child := next(events), yaml.CollectionEndEvent):
            children.append(_node(child, events, anchors, depth + 1))
            if (size := size + children[-1].size) > MAX_EXPANDED:
                raise Mistake(line, f"Aliases expand the file past {MAX_EXPANDED:,} characters. Use fewer of them")
        is_list = isinstance(event, yaml.SequenceStartEvent)
        node = Node(line, children if is_list else tuple(zip(children[::2], children[1::2], strict=True)), size)
    if event.anchor:
        anchors[event.anchor] = node
    return node
