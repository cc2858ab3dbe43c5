"""The pages say what is so, and lead a reader to what they came for."""

import contextlib
import sqlite3
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kitaru_adk import KitaruClient
from tests.dashboard import flows
from tests.dashboard.site import call_row, press, resume, run, update
from tests.support.processes import in_child

PROMPT = "Refund up to {} euros. " + "Never guess an order number. " * 35 + "Sign as {}."


@pytest.mark.costly
def test_two_whole_turns_show_each_changed_word_of_their_prompts(page):
    def both():
        for exec_id, words in (("a", (100, "Sam")), ("b", (250, "Alex"))):
            Path("instruction").write_text(PROMPT.format(*words))
            flows.consulting.with_options(exec_id=exec_id).run()

    in_child(both)
    page.goto("/compare?a=a&b=b")
    expect(page.locator("#parting mark")).to_have_text(["100", "Sam", "250", "Alex"])
    old = page.locator("#parting .value").first
    assert old.inner_text().count("Never guess") < 8
    old.locator("summary").click()
    assert old.inner_text().count("Never guess") == 35


@pytest.mark.thorough
def test_results_that_look_like_events_differ_in_their_ids(page):
    posts = {exec_id: {"id": exec_id, "author": "ana", "timestamp": 1} for exec_id in ("a", "b")}
    in_child(lambda: [flows.returning.with_options(exec_id=key).run(post).exec_id for key, post in posts.items()])
    page.goto("/compare?a=a&b=b")
    expect(page.locator(".card", has_text="Outcome").locator("mark")).to_have_text(["a", "b"])


@pytest.mark.costly
def test_a_retry_on_the_next_day_does_not_shrink_the_other_bars(page, store):
    Path("outage").touch()
    run(flows.mailing, "order", 1)
    Path("outage").unlink()
    run(flows.mailing, "order", 1)
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE checkpoints SET ended_at = ended_at + 86400 WHERE name = 'send_receipt'")
    page.goto("/executions/order")
    expect(call_row(page, "same").locator("rect")).to_have_attribute("width", "100.0%")
    call_row(page, "send_receipt").click()
    expect(page.locator("#panel .facts")).to_contain_text("Took, with pauses1.0 d")


@pytest.mark.thorough
def test_every_page_gives_the_same_tokens(page):
    run(flows.consulting, "whole")
    run(flows.consulting, "failed", fails=True)
    in_child(lambda: flows.consulting.with_options(exec_id="again").replay("whole") and None)
    for exec_id, heading, tokens in (
        ("whole", "spent", "3,450"),
        ("failed", "spent", "2,300"),
        ("again", "reused", "3,450"),
    ):
        page.goto(f"/executions/{exec_id}")
        expect(page.locator("#spent, #reused")).to_have_id(heading)
        expect(page.locator(f"#{heading}")).to_contain_text(f"{tokens} tokens")
        expect(page.locator(".call").first).to_contain_text(f"{tokens} tok")
        expect(page.locator(".token-count s").first).to_have_count(int(heading == "reused"))
        page.goto(f"/conversation?execution={exec_id}")
        expect(page.locator("#spent, #reused")).to_have_id(heading)
        expect(page.locator(f"#{heading}")).to_contain_text(f"{tokens} tokens")
    page.goto("/compare?a=failed&b=again")
    expect(page.locator(".pair dd")).to_contain_text(["2,300 tokens", " 0 tokens", " 0 tokens", "3,450 tokens"])

    page.goto("/overview")
    expect(page.locator(".figures dt + dd")).to_contain_text(["3", "1", "s", "5,750", "$0.0034"])
    expect(page.locator("#executions-chart .key")).to_have_text(["completed", "failed"], use_inner_text=True)
    expect(page.locator("#cost-chart rect.cost").first).to_be_visible()
    page.locator("#failures").get_by_text("The model is away").click()
    expect(page.locator("h1")).to_have_text("failed")


@pytest.mark.costly
def test_a_crash_is_listed_with_the_failures_and_names_its_call(page):
    Path("power-cut").touch()
    run(flows.charging, "order")
    page.goto("/?status=running")
    expect(page.get_by_text("No execution matches.")).to_be_visible()
    page.get_by_role("link", name="failed").click()
    page.get_by_role("link", name="order").click()
    expect(page.locator("#summary")).to_contain_text("runs again unless")
    page.locator("#summary").get_by_role("link", name="charge", exact=True).click()
    expect(page.locator("#panel")).to_contain_text("it may have taken effect")


@pytest.mark.costly
def test_a_denied_call_did_not_run_and_a_parked_whole_turn_is_not_in_doubt(page):
    run(flows.refused, "denied")
    page.goto("/executions/denied")
    expect(call_row(page, "refund").locator(".state")).to_have_text("denied")

    run(flows.consulting, "before")
    Path("instruction").write_text("Be kind.")
    in_child(lambda: flows.consulting.with_options(exec_id="after").replay("before") and None)
    page.goto("/executions/after")
    expect(page.locator(".call .state")).to_have_text(["paused"])


@pytest.mark.costly
def test_only_what_could_deceive_is_escaped(page):
    plain = "12\u00a0€\u3000👩\u200d👧\nnext"
    run(flows.returning, "order", {"text": plain, "nested": [plain], "code": "42", "count": 42, "to": "a\u202eb\u200b"})
    run(flows.returning, "digits", "42")
    page.goto("/executions/order")
    shown = page.locator("#section-Result dd").all_text_contents()
    assert shown == [f'"{plain}"', f'["{plain}"]', '"42"', "42", '"a\\u202eb\\u200b"']
    page.goto("/executions/digits")
    expect(page.locator("#section-Result .value")).to_have_text('"42"')


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_a_session_reads_as_one_chat_across_its_executions(page):
    run(flows.chatting, "first", "It came like this", "That looks", with_photo=True, finish_reason="MAX_TOKENS")
    run(flows.chatting, "stranger", "Not mine", "No", user="u2")
    run(flows.support, "second", confirm=True)
    page.goto("/inbox")
    page.get_by_role("link", name="conversation").click()
    expect(page.locator(".bubble")).to_have_text("Please refund A-17")
    expect(page.get_by_role("link", name="u1 / chat")).to_be_visible()

    def approve():
        executions = KitaruClient().executions
        executions.input("second", wait=executions.get("second").pending_wait.wait_id, value=True, by="ana")

    in_child(approve)
    resume("second")
    page.goto("/executions/second")
    expect(call_row(page, "shop").first).to_contain_text("Please refund A-17")
    expect(call_row(page, "shop").last).to_contain_text("an approval")
    expect(call_row(page, "scripted").first).to_contain_text("clerk")
    page.get_by_role("link", name="u1 / chat").click()

    said = ["It came like this", "", "That looks", "Please refund A-17", "It is settled."]
    expect(page.locator(".bubble")).to_have_text(said)
    expect(page.locator(".bubble img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".exchange").first).to_contain_text("stopped by MAX_TOKENS")
    expect(page.locator(".exchange footer").first).to_contain_text("1,150 tokens, $0.0007")
    expect(page.locator(".asking")).to_contain_text("Approved by ana")
    refund = page.locator(".tool", has_text="amount=140")
    expect(refund.get_by_text("refunded")).to_be_hidden()
    refund.locator("summary").click()
    expect(refund.get_by_text("refunded")).to_be_visible()


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_executions_are_found_by_id_time_user_and_session(page):
    ids = (("order-1", "ana", "s1"), ("order-2", "ben", "s1"), ("quote-1", "ana", "s2"))
    in_child(
        lambda: [
            flows.chatting.with_options(exec_id=i).run("Hi", "Hello", user=u, session=s).exec_id for i, u, s in ids
        ]
    )
    for typed, found in (
        ({"Id": "order"}, ["order-2", "order-1"]),
        ({"User": "ana", "Since": "1h"}, ["quote-1", "order-1"]),
        ({"Id": "order", "User": "ben", "Session": "s1"}, ["order-2"]),
        ({"Until": "2020-01-01 14:30"}, []),
    ):
        page.goto("/")
        for label, text in typed.items():
            page.get_by_label(label, exact=True).fill(text)
        with page.expect_navigation():
            press(page, "Filter")
        expect(page.locator("#executions a.id")).to_have_text(found)


@pytest.mark.thorough
def test_a_long_timeline_opens_at_its_failure_is_searched_and_stays_put(page, client):
    Path("outage").touch()
    run(flows.mailing, "long", 260)
    page.set_viewport_size({"width": 400, "height": 700})
    page.goto("/executions/long")
    failed = call_row(page, "send_receipt")
    expect(failed).to_be_in_viewport()
    failed.click()
    expect(page.locator("#panel h2").first).to_have_text("function send_receipt")
    expect(page.locator("#panel h2").first).to_be_in_viewport()
    page.get_by_label("Close").click()
    expect(failed).to_be_focused()
    expect(failed).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 400

    page.set_viewport_size({"width": 1280, "height": 800})
    page.locator("#summary").get_by_role("link", name="send_receipt").click()
    page.locator("#panel").get_by_text("Traceback", exact=True).click()
    page.locator("#calls").evaluate("list => list.scrollTop = 300")
    row = failed.element_handle()
    client.executions.cancel("long")
    update(page)
    expect(page.locator("#status")).to_have_text("cancelled")
    expect(page.locator("#panel .failure pre")).to_be_visible()
    assert page.locator("#calls").evaluate("list => list.scrollTop") == 300
    assert row.evaluate("row => row.isConnected")  # so a click that has begun on it still ends on it

    page.get_by_label("Find a call").fill("value=17")
    page.get_by_label("Find a call").press("Enter")
    expect(page.locator(".call")).to_have_count(11)


@pytest.mark.costly
def test_a_large_value_is_downloaded_and_never_put_on_the_page(page):
    text = "word " * 400_000 + "end"
    run(flows.returning, "order", text)
    page.goto("/executions/order?whole=1")
    assert len(page.content()) < 300_000
    with page.expect_download() as started:
        page.locator("#section-Result").get_by_role("link", name="Download").click()
    assert Path(started.value.path()).read_text() == text
