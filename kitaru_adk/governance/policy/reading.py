"""From a policy's file to its parts, or to a list of its mistakes."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import Final

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.governance import pii
from kitaru_adk.governance.decisions import Verdict
from kitaru_adk.governance.policy import document, lint
from kitaru_adk.governance.policy.conditions import Expression, InvalidExpression
from kitaru_adk.governance.policy.document import Mistake, Node
from kitaru_adk.governance.policy.rules import Limit, Rule

_MISTAKES_SHOWN: Final = 20
_GLOB: Final = re.compile(r"(?!\.)(?:[\w.:/@*?-]|\[!?[\w.-]+\])+")
_NO_GLOB: Final = re.compile(r"[_-]\.\*|[.:]$|^(?:true|false|[\d.]+)$")
_LOOKALIKES: Final = {
    "\t": "a tab: use spaces",
    "[\u2018\u2019\u201c\u201d\u201e]": "curly quotes: use straight ones",
    "[\xa0\u2007\u202f\u3000]": "a non-breaking or wide space: use a plain one",
    "[\u200b-\u200f\u2060\ufeff]": "an invisible character: type it again",
    "[\u2010-\u2015\u2212]": "a typographic dash: use a hyphen",
}


def read(path: str | os.PathLike[str]) -> tuple[tuple[Rule, ...], tuple[str, ...], pii.PiiPolicy]:
    """The rules, the untrusted tools and the PII settings."""
    data = _contents(path)
    mistakes: list[Mistake] = []
    rules: list[Rule] = []
    untrusted: tuple[str, ...] = ()
    settings = pii.PiiPolicy()

    @contextlib.contextmanager
    def going_on() -> Iterator[None]:
        try:
            yield
        except Mistake as mistake:
            mistakes.append(mistake)

    with going_on():
        fields = document.parse(data).fields("The policy", ("rules", "untrusted", "pii"))
        has_untrusted = "untrusted" in fields and fields["untrusted"].value != []
        with going_on():
            untrusted = _globs(fields["untrusted"], "`untrusted`") if has_untrusted else ()
        with going_on():
            settings = _pii(fields["pii"]) if "pii" in fields else settings
        lines_of_ids: dict[str, int] = {}
        for node in fields["rules"].items("`rules`") if "rules" in fields else ():
            with going_on():
                rules.append(_rule(node, lines_of_ids, has_untrusted))
    if mistakes:
        raise KitaruUsageError(_report(os.fspath(path), data.decode("utf-8-sig", "replace"), mistakes))
    return tuple(rules), untrusted, settings


def _contents(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise KitaruUsageError(f"A policy is given as the path of a YAML file; got {type(path).__name__}.")
    try:
        with open(path, "rb") as file:
            data = file.read(document.MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise KitaruUsageError(
            f"The policy {os.fspath(path)!r} cannot be read: {cause}. Give the path of a YAML file."
        ) from None
    if len(data) > document.MAX_BYTES:
        raise KitaruUsageError(
            f"The policy {os.fspath(path)!r} is larger than the limit of {document.MAX_BYTES // 1024} KiB. "
            "Check that it is the right file, and move long lists into a decider."
        )
    return data


def _report(path: str, text: str, mistakes: list[Mistake]) -> str:
    lines, report = re.split("\r\n|[\r\n\x85\u2028\u2029]", text), []
    for mistake in sorted(mistakes, key=lambda mistake: mistake.line)[:_MISTAKES_SHOWN]:
        # YAML often notices a wrong character only on the next line.
        hints = "".join(
            f" Line {number} has {hint}."
            for number, line in list(enumerate(lines, 1))[max(0, mistake.line - 2) : mistake.line]
            for pattern, hint in _LOOKALIKES.items()
            if re.search(pattern, line)
        )
        report.append(f"{path}, line {mistake.line}: {mistake}{'' if str(mistake).endswith('?') else '.'}{hints}")
    if len(mistakes) > len(report):
        report.append(f"There are {len(mistakes) - len(report)} more.")
    return "\n".join(report)


def _rule(node: Node, lines_of_ids: dict[str, int], has_untrusted: bool) -> Rule:
    fields = node.fields("A rule", ("id", "tool", "model", "when", "limit", "action", "reason", "expires_in"))
    if "id" not in fields:
        raise Mistake(node.line, "A rule has no `id`. Give it one: the evidence names rules by it")
    rule_id, line = fields["id"].text("`id`"), fields["id"].line
    if rule_id in lines_of_ids:
        raise Mistake(line, f"The id {rule_id!r} is already used on line {lines_of_ids[rule_id]}. Rename one")
    if rule_id.startswith(pii.RULE_PREFIX):
        raise Mistake(line, f"Ids that start with {pii.RULE_PREFIX!r} name PII findings. Rename {rule_id!r}")
    lines_of_ids[rule_id] = line
    globs = {kind: _globs(fields[kind], f"`{kind}`") if kind in fields else () for kind in ("tool", "model")}
    if not any(globs.values()):
        raise Mistake(node.line, f'The rule {rule_id!r} has no `tool` and no `model`. For every tool, add tool: "*"')
    if "action" not in fields:
        raise Mistake(node.line, f"The rule {rule_id!r} has no `action`. Add one of deny, ask, flag")
    action = Verdict(fields["action"].choice("`action`", ("deny", "ask", "flag")))
    if "expires_in" in fields and action != Verdict.ASK:
        raise Mistake(fields["expires_in"].line, f"`expires_in` is for an ask, and the action is {action}. Remove it")
    limit = _limit(fields["limit"], globs, has_untrusted) if "limit" in fields else None
    default_reason = (
        f"The call is over the limit of the rule {rule_id!r}." if limit else f"The rule {rule_id!r} applies."
    )
    return Rule(
        id=rule_id,
        tools=globs["tool"],
        models=globs["model"],
        when=_expression(fields["when"], "when", globs, has_untrusted) if "when" in fields else None,
        limit=limit,
        action=action,
        reason=fields["reason"].text("`reason`") if "reason" in fields else default_reason,
        expires_in=_seconds(fields["expires_in"], "`expires_in`") if "expires_in" in fields else None,
    )


def _limit(node: Node, globs: dict[str, tuple[str, ...]], has_untrusted: bool) -> Limit:
    fields = node.fields("`limit`", ("window", "per", "count", "sum", "max"))
    if "window" not in fields:
        raise Mistake(node.line, "`limit` has no `window`. Add the seconds that it looks back")
    if ("sum" in fields) != ("max" in fields) or not ("count" in fields or "sum" in fields):
        raise Mistake(node.line, "`limit` needs a `count` of calls, or a `sum` together with its `max`, or both")
    count = fields["count"].number("`count`") if "count" in fields else None
    if count is not None and not count.is_integer():
        raise Mistake(fields["count"].line, f"`count` must be a whole number; it is {count}")
    return Limit(
        window=_seconds(fields["window"], "`window`"),
        per=fields["per"].choice("`per`", ("user", "session", "all")) if "per" in fields else "all",
        count=None if count is None else int(count),
        sum=_expression(fields["sum"], "sum", globs, has_untrusted) if "sum" in fields else None,
        max=fields["max"].number("`max`") if "max" in fields else None,
    )


def _seconds(node: Node, what: str) -> float:
    seconds = node.number(what, "a number of seconds")
    if seconds > 100 * 365 * 86400:
        raise Mistake(node.line, f"{what} is more than 100 years. Give it in seconds")
    return seconds


def _expression(node: Node, key: str, globs: dict[str, tuple[str, ...]], has_untrusted: bool) -> Expression:
    try:
        expression = Expression(node.text(f"`{key}`"))
    except InvalidExpression as problem:
        raise Mistake(node.line, f"`{key}` {problem}") from None
    if first := next(lint.problems(expression, globs, is_amount=key == "sum", has_untrusted=has_untrusted), None):
        raise Mistake(node.line, f"`{key}` {first}")
    return expression


def _globs(node: Node, what: str) -> tuple[str, ...]:
    globs = set()
    for item in node.one_or_more(what):
        glob = item.text(what)
        if not _GLOB.fullmatch(glob) or _NO_GLOB.search(glob) or not unicodedata.is_normalized("NFKC", glob):
            raise Mistake(
                item.line,
                f"{what} has {glob[:60]!r}, which no name can match. Write a name, a glob like send_* "
                "(not a regular expression), or a list like [refund, cancel]",
            )
        globs.add(glob)
    return tuple(sorted(globs))


def _pii(node: Node) -> pii.PiiPolicy:
    fields = node.fields("`pii`", (*pii.ACTIONS, "kinds"))
    actions = {key: fields[key].choice(f"`{key}`", known) for key, known in pii.ACTIONS.items() if key in fields}
    if not actions:
        raise Mistake(node.line, "`pii` checks nothing. Add `arguments`, `results` or `prompts`")
    kinds = set(pii.KINDS)
    if "kinds" in fields:
        kinds = {item.choice("A kind", pii.KINDS) for item in fields["kinds"].one_or_more("`kinds`")}
    return pii.PiiPolicy(kinds=tuple(kind for kind in pii.KINDS if kind in kinds), **actions)
