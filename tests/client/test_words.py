"""What a diff counts as a difference, and how it shows one."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kitaru_adk.client.comparison import word_diff
from tests.cli.terminal import cli
from tests.dashboard import flows

TEXTS = st.lists(st.sampled_from(["a", "bb", "1.5", " ", " ", "\n", ",", "語", "long " * 30])).map("".join)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(TEXTS, TEXTS)
def test_the_pieces_spell_both_texts(old, new):
    pieces = word_diff(old, new)
    assert "".join(piece.text for piece in pieces if piece.kind != "added") == old
    assert "".join(piece.text for piece in pieces if piece.kind != "removed") == new


def test_the_command_shows_each_edit_of_a_long_text_and_folds_the_rest():
    for exec_id, words in (("a", ("19.90", "Sam")), ("b", ("19.95", "Alex"))):
        flows.returning.with_options(exec_id=exec_id).run(
            "Up to {}. {} Sign as {}.".format(words[0], "Be kind. " * 120, words[1])
        )
    shown = cli("executions", "diff", "a", "b").out
    assert all(word in shown for word in ("19.90", "19.95", "Sam", "Alex", "…"))
    assert shown.count("Be kind.") < 60


def test_data_that_only_looks_like_an_event_is_compared_whole(client):
    for number in (1, 2):
        post = {"id": number, "author": "ana", "timestamp": number, "function_call": {"id": number}}
        flows.returning.with_options(exec_id=f"e{number}").run(post)
    changes = client.executions.diff("e1", "e2").outcome
    assert [change.path for change in changes] == [".id", ".timestamp", ".function_call.id"]


def test_the_commands_tell_text_from_numbers_and_reused_tokens_from_spent():
    for exec_id, value in (("text", "42"), ("lines", "12\u00a0€\nnext")):
        flows.returning.with_options(exec_id=exec_id).run(value)
    assert '"42"' in cli("executions", "get", "text").out
    assert '"12\u00a0€\n       next"' in cli("executions", "diff", "text", "lines").out

    flows.consulting.with_options(exec_id="whole").run()
    flows.consulting.with_options(exec_id="again").replay("whole")
    shown = " ".join(cli("executions", "get", "again").out.split())
    assert "reused 3,450 tokens (3,000 in, 300 out, 150 reasoning), $0.0020" in shown
    assert "spent" not in shown
