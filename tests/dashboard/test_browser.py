"""The pages as a person uses them, in headless Chromium."""

import getpass
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.dashboard import flows
from tests.dashboard.site import call_row, press, resume, run, update
from tests.support.processes import in_child
from tests.workers.fleet import Worker

both_stores = pytest.mark.both_stores


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_the_list_filters_and_keeps_itself_fresh(page):
    assert "token" not in page.url
    run(flows.counting, "first", tags=["nightly"])
    run(flows.shipping, "second")
    update(page)
    listed = page.locator("#executions a.id")
    expect(listed).to_have_text(["second", "first"])
    expect(page.locator("#waiting")).to_have_text("1")

    page.get_by_role("link", name="waiting").click()
    expect(listed).to_have_text(["second"])
    page.get_by_role("link", name="all", exact=True).click()
    page.get_by_role("link", name="nightly").click()
    expect(listed).to_have_text(["first"])
    page.get_by_label("Flow").select_option("shipping")
    press(page, "Filter")
    expect(page.get_by_text("No execution matches.")).to_be_visible()


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_a_failure_is_read_retried_by_a_worker_and_replayed_from_a_call(page, ledger, tmp_path):
    Path("outage").touch()
    run(flows.support, "order")
    page.goto("/executions/order")
    expect(page.locator("#summary")).to_contain_text("The mail server is away")
    expect(page.locator(".call .state")).to_have_text(["ran"] * 6 + ["failed"])

    call_row(page, "look_up_order").click()
    for title, text in (("Arguments", '"A-17"'), ("Result", "Desk lamp"), ("State change", "last_order")):
        expect(page.locator("#panel details", has=page.get_by_text(title, exact=True))).to_contain_text(text)
    call_row(page, "scripted").last.click()
    expect(page.locator("#panel .facts")).to_contain_text("Spent")
    expect(page.locator("#panel")).to_contain_text("Please refund A-17")

    Path("outage").unlink()
    press(page, "Retry")
    expect(page.get_by_text("No worker is running support.")).to_be_visible()
    worker = Worker([flows.__name__], tmp_path / "worker.log")
    try:
        expect(page.locator("#status")).to_have_text("completed")
        assert ledger.counts == {"look_up_order": 1, "refund": 1, "send_receipt": 2}

        call_row(page, "refund").click()
        press(page, "Replay from here")
        expect(page.get_by_role("dialog").locator("li b")).to_have_text(["refund", "send_receipt"])
        expect(page.get_by_role("dialog")).to_contain_text("1 model call")
        press(page, "Run them again")
        expect(page.get_by_text("Replay of")).to_be_visible()
        expect(page.locator("#status")).to_have_text("completed")
    finally:
        worker.kill()
    expect(page.locator(".call .state")).to_have_text(["ran"] + ["reused"] * 3 + ["ran"] * 3)
    assert ledger.counts == {"look_up_order": 1, "refund": 2, "send_receipt": 3}


@pytest.mark.costly
def test_a_call_cut_off_by_a_crash_is_in_doubt_and_its_execution_can_be_cancelled(page, client):
    Path("power-cut").touch()
    run(flows.support, "order")
    page.goto("/executions/order")
    expect(page.locator("#status")).to_have_text("crashed")
    call_row(page, "refund").click()
    expect(page.locator("#panel")).to_contain_text("it may have taken effect")

    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Cancel")
    expect(page.locator("#status")).to_have_text("cancelled")
    assert client.executions.get("order").status == "cancelled"


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_the_inbox_approves_a_policys_ask_and_denies_a_confirmation(page, ledger):
    run(flows.support, "governed", governed=True)
    run(flows.support, "confirmed", "B-2", confirm=True)
    page.goto("/inbox")
    expect(page.locator(".question", has_text="confirmed")).to_contain_text('"B-2"')
    page.locator(".question", has_text="confirmed").get_by_role("button", name="Deny").click()
    expect(page.locator(".settled")).to_contain_text(f"Denied by {getpass.getuser()}")
    resume("confirmed")
    assert ledger.counts["refund"] == 0

    expect(page.locator(".question").last).to_contain_text("Refunds over 100 need a person")
    page.get_by_label("Comment").fill("Photo checked")
    page.get_by_label("Comment").press("Enter")  # which must not approve
    press(page, "Approve")
    expect(page.locator(".notice.approved")).to_contain_text("Photo checked")
    resume("governed")
    assert ledger.counts["refund"] == 1

    page.goto("/executions/governed")
    call_row(page, "refund").click()
    expect(page.locator("#panel")).to_contain_text("big-refund")
    expect(page.locator("#panel")).to_contain_text(f"by {getpass.getuser()}: Photo checked")


@pytest.mark.costly
def test_a_form_follows_its_schema_and_keeps_what_was_typed(page):
    run(flows.shipping, "parcel")
    page.goto("/inbox")
    page.get_by_label("City").fill("Tromsø")
    run(flows.asking, "later", "Is it urgent?")
    update(page)
    expect(page.locator(".question")).to_have_count(2)

    page.get_by_label("Boxes").fill("0")
    page.get_by_label("Speed").select_option("express")
    page.get_by_label("Fee").fill("4.10")
    press(page, "Send answer")
    expect(page.get_by_role("alert")).to_contain_text("boxes")
    page.get_by_label("Boxes").fill("2")
    press(page, "Send answer")
    expect(page.locator(".settled")).to_contain_text("Answered by")
    delivery = {"city": "Tromsø", "boxes": 2, "speed": "express", "fee": "4.10", "insured": False, "note": None}
    assert resume("parcel") == delivery


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@both_stores
def test_a_replay_is_shown_beside_its_source(page):
    run(flows.support, "before")
    Path("instruction").write_text("Be kind.")
    in_child(lambda: flows.support.with_options(exec_id="after").replay("before") and None)
    page.goto("/executions/after")
    page.get_by_role("link", name="Compare with source").click()
    expect(page.locator("#parting h2")).to_have_text("First difference: model scripted")
    expect(page.locator("#parting mark")).to_have_text(["brief", "kind"])
    expect(call_row(page, "refund").locator(".state")).to_have_text(["ran", "reused"])
    page.locator(".call.changed").last.click()
    expect(page.locator("#rows .change h3")).to_have_text(["instruction"])

    page.get_by_label("Execution B").fill("before")
    press(page, "Compare")
    expect(page.locator("#parting")).to_have_text("They do not differ.")


def test_all_that_comes_from_an_execution_stays_text(page):
    text = "\"'><img class=planted src=x>{{7*7}}&amp;#?/%41"
    run(flows.echoing, text, text, tags=[text])
    run(flows.counting, "other")

    def check():
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator(".planted").count() == 0

    page.reload()
    check()
    page.goto("/inbox")
    check()
    page.get_by_label("Answer").fill(text)
    press(page, "Send answer")
    expect(page.locator(".settled")).to_contain_text("Answered by")
    run(flows.echoing, text, text, tags=[text])
    page.get_by_role("link", name=text).click()
    expect(page.locator("#status")).to_have_text("failed")
    check()
    page.locator(".call.failed").click()
    expect(page.locator("#panel")).to_contain_text("ValueError")
    check()
    page.get_by_role("link", name="Compare").click()
    page.get_by_label("Execution B").fill("other")
    press(page, "Compare")
    expect(page.locator("#parting")).to_be_visible()
    check()
