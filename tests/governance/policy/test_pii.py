"""What is found, what is left alone, and what a policy does about it."""

import pytest

from kitaru_adk.governance import GatedCall
from kitaru_adk.governance.pii import KINDS
from kitaru_adk.governance.pii.masking import masked
from tests.governance.policy.policies import decisions, load, rule, tool, verdicts

CARD = "4111 1111 1111 1111"
# In pieces, so that no scanner of repositories takes them for real.
KEYS = ["AKIA" + "A1" * 8, "AIza" + "x1_-y" * 7, "sk-" + "proj-" + "aB3" * 12, "ghp_" + "aB3" * 12]
PEM = "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIB\nabcd\n-----END RSA PRIVATE KEY-----"
SAMPLES = {
    "card": [CARD, "4111111111111111", "5555-5555-5555-4444", "3782 822463 10005", CARD.replace(" ", "\xa0")],
    "ssn": ["123-45-6789", "123 45 6789", "123\u201345\u20136789", "12\u200b3-45-6789", "\uff11\uff12\uff13-45-6789"],
    "iban": ["DE89 3704 0044 0532 0130 00", "GB82WEST12345698765432", "nl91abna0417164300"],
    "email": ["ann.lee+x@mail.example.co.uk", "josé@exämple.de"],
    "phone": ["+44 20 7946 0958", "+14155552671", "(415) 555-2671", "555-123-4567", "415 555 2671"],
    "ip": ["192.0.2.7", "2001:db8::1", "2001:0db8:85a3:0000:0000:8a2e:0370:7334"],
    "api_key": [*KEYS, "eyJ" + "hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln"],
    "private_key": [PEM],
}


@pytest.mark.parametrize(("kind", "sample"), [(kind, sample) for kind in SAMPLES for sample in SAMPLES[kind]])
def test_a_value_is_masked_whole_and_its_surroundings_are_kept(kind, sample):
    for frame in ("{}", "It is {}.", "é ({}), {}: x", '"a\\n{}\\n"'):
        assert masked(frame.replace("{}", sample), KINDS) == (frame.replace("{}", f"[{kind.upper()}]"), [kind])


@pytest.mark.parametrize(
    "value",
    [
        *("4111 1111 1111 1112", "DE88370400440532013000", "000-12-3456", "order 123456789", "4155552671"),
        *("2026-01-15T12:30:45+01:00", "1.2.3.4.5", "999.1.1.1", "a[1::2]", "std::vector", "00:1a:2b:3c:4d:5e"),
        *("logo@2x.png", "react@18.2.0", "sk-learn-is-a-library-for-python", "550e8400-e29b-41d4-a716-446655440000"),
        *("0.4111111111111111", "200 100 3000", 1767225600000, 12.5, float("inf"), float("nan"), True, None),
    ],
)
def test_a_lookalike_is_left_alone(value):
    assert masked([value], KINDS) == ([value], [])


def test_bare_digits_and_plain_secrets_need_a_label():
    value = {"customerSsn": 123456789, "phone_number": "020 7946 0958", "note": "SSN: 123456789, api_key=" + "a1" * 10}
    expected = {"customerSsn": "[SSN]", "phone_number": "[PHONE]", "note": "SSN: [SSN], api_key=[API_KEY]"}
    assert masked(value, KINDS)[0] == expected


def test_figures_next_to_a_value_do_not_hide_it():
    text = f"2024 {CARD} 123 and +44 20 7946 0958 2026"
    assert masked(text, KINDS)[0] == "2024 [CARD] 123 and [PHONE] 2026"


def test_keys_numbers_and_nested_values_are_masked_and_no_entry_is_lost():
    value = {"a@example.com": [{"n": 4111111111111111}], "b@example.com": 4111111111111111.0, "kept": 7}
    assert masked(value, KINDS)[0] == {"[EMAIL]": [{"n": "[CARD]"}], "[EMAIL] 2": "[CARD]", "kept": 7}
    assert value["a@example.com"] == [{"n": 4111111111111111}]


@pytest.mark.parametrize("filler", ["a", "1", "1 ", "a.", "a@", "abc:", "eyJ", "sk-", "-----BEGIN "])
def test_a_value_is_found_after_a_long_run_of_near_misses(filler):
    assert masked(filler * (40_000 // len(filler)) + ", 123-45-6789", KINDS)[0].endswith(", [SSN]")


def test_a_private_key_that_is_cut_off_is_masked_to_the_end():
    assert masked("key: " + PEM[:40], KINDS)[0] == "key: [PRIVATE_KEY]"


@pytest.mark.parametrize("action", ["flag", "ask", "deny"])
def test_a_finding_names_its_kinds_and_not_its_values(action):
    policy, text = load(f"pii: {{arguments: {action}, prompts: {action}}}"), f"{CARD} ann@example.com"
    for call in (tool(note=text), GatedCall(kind="model", name="m", prompt=text)):
        [decision] = decisions(policy, call)
        assert (decision.verdict, decision.replacement) == (action, None)
        assert decision.reason.endswith(" sensitive data: card, email.")


def test_rules_see_the_arguments_unmasked():
    policy = load(rule("when: args.note.startsWith('4111')", action="ask") + "pii: {arguments: mask}")
    found = [(decision.verdict, decision.replacement) for decision in decisions(policy, tool(note=CARD))]
    assert found == [("ask", None), ("flag", {"note": "[CARD]"})]


@pytest.mark.parametrize(
    ("action", "expected"), [("flag", ("flag", None)), ("mask", ("flag", {"a": "[CARD]"})), ("deny", ("deny", None))]
)
def test_a_result_is_flagged_masked_or_withheld(action, expected):
    policy = load(f"pii: {{results: {action}}}")
    decision = policy.screen(tool(), {"a": CARD})
    assert (decision.verdict, decision.replacement) == expected
    assert policy.screen(tool(), {"a": "nothing"}) is None
    assert decisions(policy, tool(note=CARD)) == []


def test_only_the_chosen_kinds_are_looked_for():
    policy = load("pii: {arguments: deny, kinds: [card]}")
    assert verdicts(policy, tool(to="ann@example.com"), tool(note=CARD)) == "allow deny"
