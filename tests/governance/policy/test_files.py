"""A policy file loads as it was meant, or its mistake is named with its line."""

import re
import sys
from pathlib import Path

import pytest

from kitaru_adk import KitaruUsageError
from kitaru_adk.governance.policy import Policy
from tests.cli.terminal import cli
from tests.governance.policy.policies import EXAMPLE, load, rule, saved

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))

MISTAKES = [
    ("rule: []", 1, "Did you mean 'rules'?"),
    ("rules: []\nrules: []", 2, "twice"),
    ("rules:", 1, "must be a list"),
    ("- id: r", 1, "must be a mapping"),
    ("", 1, "empty"),
    ("# nothing\n---\n", 1, "empty"),
    ("rules: []\n---\nrules: []", 3, "second YAML document"),
    ("rules:\n\t- id: r", 2, "a tab"),
    ("rules:\n\xa0\xa0- id: r", 2, "non-breaking"),
    ("rules: []\n\x1a", 2, "U+001A"),
    ("rules: []\n# café".encode("cp1252"), 2, "Save it as UTF-8"),
    ("rules: " + "[" * 5000, 1, "nested deeper"),
    (BOMB, 7, "Aliases expand"),
    ("rules: &a [*a]", 1, "alias"),
    ("rules: [{tool: x, action: deny}]", 1, "no `id`"),
    ("rules: [{id: r, tool: x}]", 1, "no `action`"),
    ("rules: [{id: pii.results, tool: x, action: deny}]", 1, "PII findings"),
    (rule("wen: args.a"), 5, "Did you mean 'when'?"),
    (rule("action: flag"), 5, "twice"),
    (rule() + "  - {id: r, tool: x, action: deny}", 5, "already used on line 2"),
    (rule(action="allow"), 4, "one of deny, ask, flag"),
    (rule(on="reason: x"), 2, "no `tool` and no `model`"),
    (rule(on="tool: []"), 3, "matches nothing"),
    (rule(on="tool: *"), 3, "quotes"),
    (rule(on="tool: *_refund"), 3, "Put a glob in quotes"),
    (rule(on="tool: refund, cancel"), 3, "no name can match"),
    (rule(on="tool: refund|cancel"), 3, "no name can match"),
    (rule(on="tool: send_.*"), 3, "not a regular expression"),
    (rule(on="tool: \u201crefund\u201d"), 3, "curly quotes"),
    (rule(on="tool: ref\u200bund"), 3, "invisible"),
    (rule(on="tool: \uff52efund"), 3, "no name can match"),
    (rule(on="tool: refund."), 3, "no name can match"),
    (rule().replace("id: ", "id:\xa0"), 3, "Line 2 has a non-breaking"),
    (rule("expires_in: 60"), 5, "for an ask"),
    (rule("expires_in: 1h", action="ask"), 5, "seconds"),
    (rule("expires_in: 0", action="ask"), 5, "more than zero"),
    (rule("when:"), 5, "it is empty"),
    (rule("when: ! has(args.a)"), 5, "in quotes"),
    (rule("when: args.a = 1"), 5, "not valid CEL"),
    (rule("when: args.a == \u2018x\u2019"), 5, "curly quotes"),
    (rule("when: args.größe > 1"), 5, "must be ASCII"),
    (rule("when: amount > 1"), 5, "args.amount"),
    (rule("when: args.a.startswith('x')"), 5, "Did you mean 'startsWith'?"),
    (rule("when: args.a.matches('(')"), 5, "regular expression"),
    (rule("when: timestamp(args.a).getHours('Europe/Pariss') < 6"), 5, "unknown time zone"),
    (rule("when: timestamp(args.a) < timestamp('2026-01-31')"), 5, "invalid timestamp"),
    (rule("when: duration(args.a) < duration('2d')"), 5, "invalid duration"),
    (rule("when: lowerAscii(args.a) == 'x'"), 5, "x.lowerAscii(...)"),
    (rule("when: size(args.a) == '3'"), 5, "type error"),
    (rule("when: equal_([args.a, 1])"), 5, "unknown function"),
    (rule("when: size(args.a)"), 5, "true or false"),
    (EXAMPLE.encode("utf-16-le"), 1, "save it as UTF-8"),
    (rule("when: prompt == 'x'"), 5, "only a model call"),
    (rule("when: has(args.a)", on="model: m"), 5, "only a tool call"),
    (rule("when: provider_tools == 'x'", on="model: m"), 5, "in provider_tools"),
    (rule("when: untrusted(args.a)"), 5, "never true"),
    (rule("when: untrusted('to')") + "untrusted: [x]", 5, "Give it an argument"),
    (rule("when: user == 42"), 5, "in quotes"),
    (rule("when: has(user.role)"), 5, "no fields"),
    (rule("when: tool == 'cancel'"), 5, "no name that"),
    (rule("when: false"), 5, "never true"),
    (rule("when: user"), 5, "true or false"),
    (rule("when: args.a" + " + 1" * 1000), 5, "operators"),
    (rule("when: args.a == " + '"\\' * 7000), 5, "a quote is not closed"),
    (rule("when: " + "(" * 100 + "args.a" + ")" * 100), 5, "nested deeper"),
    (rule("limit: {count: 1}"), 5, "no `window`"),
    (rule("limit: {window: 1, sum: args.a}"), 5, "`max`"),
    (rule("limit: {window: 1, count: 1.5}"), 5, "whole number"),
    (rule("limit: {window: 1, sum: user, max: 1}"), 5, "a number"),
    (rule("limit: {window: 1, count: 1, per: tenant}"), 5, "user, session, all"),
    ("pii: {prompts: mask}", 1, "flag, ask, deny"),
    ("pii: {results: ask}", 1, "flag, mask, deny"),
    ("pii: {kinds: [card]}", 1, "checks nothing"),
    ("pii:\n  results: mask\n  kinds:\n    - card\n    - name", 5, "A kind must be"),
]


@pytest.mark.parametrize(("content", "line", "cause"), MISTAKES, ids=[cause for _, _, cause in MISTAKES])
def test_a_mistake_is_named_with_its_file_and_line(content, line, cause):
    with pytest.raises(KitaruUsageError, match=rf"^policy.yaml, line {line}: .*{re.escape(cause)}"):
        load(content)


def test_a_file_loads_alike_however_it_was_saved():
    forms = [EXAMPLE.encode(encoding) for encoding in ("utf-8-sig", "utf-16")]
    forms += [f"\ufeff{EXAMPLE}".encode("utf-16-be")]
    forms += [EXAMPLE.replace("\n", end) for end in ("\r\n", "\r", "  \n\n", " # why\n")]
    forms += [EXAMPLE.rstrip(), f"---\n{EXAMPLE}---\n", EXAMPLE.replace("amount > 100", "amount>100 // why")]
    forms += [EXAMPLE.replace("tool: refund", "tool: ['refund']"), EXAMPLE.replace("86400", "86400.0")]
    assert {load(form).digest for form in forms} == {load(EXAMPLE).digest}


def test_any_change_of_meaning_changes_the_digest():
    edits = [("", ""), ("> 100", "> 101"), (": ask", ": ask\n    model: m"), ("86400", "1"), ("fetch", "get")]
    edits += [("mask", "deny"), ("mask", "mask, kinds: card"), ("person", "clerk"), ("big-", "")]
    assert len({load(EXAMPLE.replace(*edit)).digest for edit in edits}) == len(edits)
    assert load(rule("when: user == 'a  b'")).digest != load(rule("when: user == 'a b'")).digest
    assert load(rule("when: user == 'a . b'")).digest != load(rule("when: user == 'a.b'")).digest


def test_an_alias_shares_a_list():
    assert load("untrusted: &web [a, b]\nrules: [{id: r, tool: *web, action: flag}]").rules[0].tools == ("a", "b")


def test_a_file_that_is_too_large_or_missing_is_refused():
    with pytest.raises(KitaruUsageError, match="256 KiB"):
        load(EXAMPLE + "#" * 256 * 1024)
    with pytest.raises(KitaruUsageError, match=r"'absent\.yaml' cannot be read"):
        Policy.load("absent.yaml")


@pytest.mark.parametrize("library", ["cel_expr_python", "phonenumbers"])
def test_a_missing_library_names_the_extra(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(KitaruUsageError, match="`governance` extra"):
        load(EXAMPLE)


def test_the_manuals_policies_load():
    page = (Path(__file__).parents[3] / "docs/guides/governance/policies.md").read_text()
    policies = [load(block) for block in re.findall(r"^```yaml\n(.*?)^```", page, re.MULTILINE | re.DOTALL)]
    assert len({policy.digest for policy in policies}) == 5


def test_check_summarises_a_valid_policy():
    digest = load(EXAMPLE).digest
    text = cli("policy", "check", "policy.yaml")
    assert (text.code, text.err) == (0, "")
    assert "big-refund: ask tool refund when args.amount > 100" in text.out
    report = cli("policy", "check", "policy.yaml", "-o", "json").json
    assert (report["command"], report["item"]["digest"]) == ("policy.check", digest)


def test_check_reports_the_mistake_of_each_rule():
    path = saved(rule("wen: x") + "  - {id: s, tool: x, action: block}\npii: on")
    text, report = cli("policy", "check", path), cli("policy", "check", path, "-o", "json")
    assert (text.code, report.code) == (2, 2)
    assert re.findall(r"policy.yaml, line (\d)", text.err) == ["5", "6", "7"]
    assert report.json["error"] == {"type": "KitaruUsageError", "message": text.err.removeprefix("Error: ").strip()}
