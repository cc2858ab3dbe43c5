"""What rules and limits decide."""

from dataclasses import replace

import pytest

from kitaru_adk.governance import Decision, GatedCall
from kitaru_adk.governance.policy import Policy
from tests.governance.policy.policies import EXAMPLE, decisions, load, rule, tool, verdicts


def test_a_rule_matches_its_tool_when_its_condition_holds():
    policy = load(EXAMPLE)
    ask = Decision("ask", "Refunds over 100 need a person", rule="big-refund", expires_in=86400)
    assert decisions(policy, tool(amount=100.5)) == [ask]
    assert verdicts(policy, tool(amount=100), tool("refunds", amount=500), tool(amount=2**70)) == "allow allow ask"
    assert policy.untrusted == ("fetch_page",)


def test_the_empty_policy_allows_and_means_the_same_as_no_rules():
    assert decisions(Policy.empty(), tool(card="4111111111111111")) == []
    assert Policy.empty().digest == load("rules: []").digest


def test_every_matching_rule_gives_a_decision():
    policy = load("rules: [{id: a, tool: '*', action: flag}, {id: b, tool: [x, 're*'], action: deny}]")
    assert [decision.rule for decision in decisions(policy, tool())] == ["a", "b"]


def test_tool_rules_and_model_rules_keep_to_their_kind():
    model = GatedCall(kind="model", name="gemini-2.5-pro")
    assert verdicts(load(rule(on="tool: '*'")), model, tool()) == "allow deny"
    assert verdicts(load(rule(on="model: '*'")), model, tool()) == "deny allow"


def test_a_condition_sees_every_variable():
    who = {"agent": "a", "user_id": "u", "app": "p", "session_id": "s"}
    condition = "when: agent + user + app + session + tool == 'aupsrefund' && confirmation.ok"
    assert verdicts(load(rule(condition)), replace(tool(), confirmation={"ok": True}, **who)) == "deny"
    policy = load(rule("when: model == 'm' && prompt == 'hi' && ('url_context' in provider_tools)", on="model: m"))
    call = GatedCall(kind="model", name="m", prompt="hi", provider_tools=["url_context"])
    assert verdicts(policy, call, replace(call, provider_tools=[])) == "deny allow"


@pytest.mark.parametrize(
    "condition",
    [
        "args.items.exists(item, item > 1) && args.items.all(tool, tool != 0)",
        "args.items.map(x, x * 2).filter(y, y > 2).size() == 1 && args.items.exists_one(x, x == 1)",
        "args.to.trim().lowerAscii().split('@')[1] == 'b.c' && args.to.upperAscii().contains('B.C')",
        "args.to.replace('A', 'z').substring(1, 2) == 'z' && args.to.indexOf('@') == 2 && ['a'].join('') == 'a'",
        "sum(args.items) == 3 && max(args.items) == 2 && min(args.items) == 1",
        r"args.to.matches(r'^\s\w@') && !has(args.cc) && type(args.to) == string",
        "timestamp(args.at).getHours() == 9 && duration('1h') > duration('1m')",
        "size('日本語です') == 5 && size(args.nul) == 3 && args.nul.endsWith('b') && args.nul != 'a'",
        "timestamp('2026-01-05T09:00:00+05:00').getHours() == 4 && timestamp(args.at).getHours('Europe/Paris') == 10",
        "double(args.items[0]) * 1.2 > 1 && size(args.items) == 2.0 && 1.0 in args.items && 1e-3 < 1",
        "args.items == [1.0, 2] && args.to != null && confirmation == null && !(null in args.items) && 'to' in args",
        "(args.items[0] == 1 ? 1 == 1 == true:false) && {'a':1 == 1} == {'a':true} && 1 < 2 == true",
        "type(args.items) == list && type(args) == map && type(args.to) != int && type(null) == null_type",
        "args.items.sum() == 3 && max(1, args.items[1]) == 2",
        "type(args.to) == bool && args.to == true || args.items[0] in ['one', 1]",
    ],
)
def test_macros_and_functions_work(condition):
    call = tool(items=[1, 2], to=" A@b.c", at="2026-01-01T09:00:00Z", nul="a\0b")
    assert decisions(load(rule(f"when: {condition}", action="flag")), call)[0].verdict == "flag"


@pytest.mark.parametrize("amount", ["hunter2", None, [1], float("nan"), 10**400, "\ud800"], ids=type)
@pytest.mark.parametrize("condition", ["args.amount > 100", "args.amount", "int(args.amount) > 1", "args[args.amount]"])
def test_a_condition_that_fails_denies_and_names_the_rule_but_no_value(condition, amount, capfd, caplog):
    [decision] = decisions(load(rule(f"when: {condition}", action="flag")), tool(amount=amount))
    assert decision.verdict == "deny"
    assert "rule 'r'" in decision.reason
    assert "hunter2" not in decision.reason + capfd.readouterr().err + caplog.text


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        ("args.x == true", "true"),
        ("args.x == true", 1),
        ("args.x != 5", "5"),
        ("args.x in [666]", "666"),
        ("args.x in {'1':1}", 1),
        ("args.x == [1]", ["1"]),
        ("args.x.exists(id, id == 666)", [1, "666"]),
        ("size(args.x.filter(id, id == 666)) > 0", ["666"]),
        ("('admin' in args.x)", "admin"),
    ],
)
def test_a_comparison_of_unlike_types_denies(condition, value):
    [decision] = decisions(load(rule(f"when: {condition}", action="flag")), tool(x=value))
    assert (decision.verdict, "unlike types" in decision.reason) == ("deny", True)


def test_a_missing_argument_is_named():
    assert "has no 'amount'" in decisions(load(EXAMPLE), tool())[0].reason


def test_a_count_limit_counts_only_the_calls_that_meet_the_condition():
    policy = load(rule("when: args.big", "limit: {window: 60, count: 2}"))
    assert (
        verdicts(policy, *(tool(big=big) for big in (True, False, True, True, False))) == "allow allow allow deny allow"
    )


def test_a_sum_limit_may_be_reached_but_not_passed():
    policy = load(rule("limit: {window: 60, sum: args.amount, max: 0.3}", action="ask"))
    assert verdicts(policy, *(tool(amount=amount) for amount in (0.1, 1, 0.2, 0.01))) == "allow ask allow ask"


def test_a_call_over_a_limit_is_tallied_in_case_it_is_approved():
    policy = load(rule("limit: {window: 60, sum: args.amount, max: 5}", action="ask"))
    [tally] = policy.judge(tool(amount=9), lambda bucket, window: (0, 0.0)).tallies
    assert (tally.amount, tally.window) == (9, 60)


@pytest.mark.parametrize("amount", [-100, "5", True, None, float("nan"), float("-inf")])
def test_a_bad_amount_is_denied_and_opens_no_room(amount):
    policy = load(rule("limit: {window: 60, sum: args.amount, max: 10}", action="ask"))
    assert verdicts(policy, tool(amount=10), tool(amount=amount), tool(amount=1)) == "allow deny ask"


@pytest.mark.parametrize(
    ("per", "expected"),
    [("session", "allow allow allow deny"), ("user", "allow deny allow deny"), ("all", "allow deny deny deny")],
)
def test_a_limit_is_kept_for_each_user_or_session_or_for_all(per, expected):
    calls = [replace(tool(), user_id=user, session_id=session) for user, session in ("a1", "a2", "b1", "a1")]
    assert verdicts(load(rule(f"limit: {{window: 60, count: 1, per: {per}}}")), *calls) == expected


def test_raising_a_limit_keeps_what_it_has_counted():
    before, after = (load(rule(f"limit: {{window: 60, count: {count}}}")) for count in (1, 2))
    assert before.digest != after.digest
    assert before.judge(tool(), lambda *_: (0, 0)).tallies == after.judge(tool(), lambda *_: (0, 0)).tallies
