"""One gesture is one action, nothing typed is lost, and the page says what became of an answer."""

import getpass
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kitaru_adk import KitaruClient
from kitaru_adk.governance.approvals import Approvals
from kitaru_adk.store import open_store
from tests.dashboard import flows
from tests.dashboard.site import Site, call_row, press, resume, run, update
from tests.support.processes import Child, in_child, wait_until
from tests.support.temporal import Temporal
from tests.workers.fleet import Fleet


def double_click(page, button, between):
    """Two clicks on one spot, with the page's answer to the first between them. The clock says 490 ms."""
    box = button.bounding_box()
    spot = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.clock.set_fixed_time(1000)
    page.mouse.click(*spot)
    between()
    page.wait_for_load_state()
    page.clock.set_fixed_time(1000.49)
    page.mouse.click(*spot)


def answer_elsewhere(exec_id, value, **who):
    in_child(lambda: KitaruClient().executions.input(exec_id, wait="wait", value=value, **who) and None)


@pytest.fixture
def agents(client):
    """Two processes, each with a refund that is held outside any flow."""
    children = [Child(flows.refund_turn) for _ in range(2)]
    yield children
    approvals = Approvals(open_store())
    for approval in approvals.list():  # or a failed test would leave them waiting
        approvals.answer(approval.approval_id, False, by="the test")


@pytest.mark.costly
def test_a_double_click_approves_one_of_two_held_calls_and_nothing_moves(page, site, agents, ledger):
    site.sign_in()
    wait_until(lambda: site.http.get("/inbox").text.count("Approve</button>") == 2)
    page.goto("/inbox")
    approve = page.get_by_role("button", name="Approve")
    second = approve.last.bounding_box()
    double_click(page, approve.first, page.locator(".settled").wait_for)
    update(page)
    expect(page.locator(".settled")).to_contain_text(f"Approved by {getpass.getuser()}")
    assert approve.bounding_box() == second

    press(page, "Deny")
    assert sorted("rejected" in agent.result() for agent in agents) == [False, True]
    assert ledger.calls == ["refund"]


@pytest.mark.thorough
def test_a_double_click_replays_once_and_a_retry_opens_nothing(page, client):
    Path("outage").touch()
    run(flows.mailing, "0123456789abcdef", 1)
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    page.goto("/executions/0123456789abcdef")
    double_click(page, page.get_by_role("button", name="Replay"), page.get_by_text("Replay of").wait_for)
    page.goto("/executions/0123456789abcdef")
    double_click(page, page.get_by_role("button", name="Retry"), page.get_by_text("No worker is running").wait_for)
    assert ([execution.status for execution in client.executions.list()], dialogs) == (["queued", "queued"], [])


@pytest.mark.costly
def test_a_refused_answer_comes_back_with_its_reason_and_all_that_was_typed(page):
    run(flows.invoicing, "bill")
    page.goto("/inbox")
    expect(page.locator(".hint")).to_contain_text(["such as 12.50", "such as 2026-03-31"])
    typed = {"Number": "17", "Total": "12,50", "Due": "2026-02-30", "Street": "Storgata 1", "Lines": "[19.90]"}
    typed["Comment"] = "By phone"

    def field(label):
        return page.get_by_label(label, exact=label == "Number").first

    for label, text in typed.items():
        field(label).fill(text)
    press(page, "Send answer")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("Total must be .* Due must be a date"))
    assert {label: field(label).input_value() for label in typed} == typed
    for label, better in (("Total", "12.50"), ("Due", "2026-03-31")):
        field(label).fill(better)
        typed[label] = better
    press(page, "Send answer")
    expect(page.locator(".settled")).to_contain_text("The flow has yet to check this answer")

    resume("bill")
    update(page)
    expect(page.get_by_role("alert")).to_contain_text("it must begin with INV")
    assert {label: field(label).input_value() for label in typed} == typed | {"Lines": '["19.90"]'}
    field("Number").fill("INV-17")
    press(page, "Send answer")
    expect(page.locator(".settled")).to_contain_text("By phone")
    assert resume("bill") == {
        "number": "INV-17",
        "total": "12.50",
        "due": "2026-03-31",
        "lines": ["19.90"],
        "address": {"street": "Storgata 1", "floor": None},
        "forward_to": None,
    }


@pytest.mark.thorough
def test_a_half_filled_form_outlasts_newer_questions_and_a_restart(browser):
    run(flows.noting, "note")
    site = Site()
    with browser.new_context(base_url=site.origin) as context:
        page = context.new_page()
        page.goto(site.link.replace("/?", "/inbox?"))
        page.get_by_label("Answer").fill("Call them, ")
        in_child(lambda: [flows.asking.with_options(exec_id=f"e{n}").run("Go?").exec_id for n in range(20)])
        update(page)
        expect(page.locator(".question")).to_have_count(21)
        site.stop()
        press(page, "Send answer")
        expect(page.get_by_role("alert")).to_contain_text("What you typed is kept")

        site = Site(site.port)
        try:
            page.goto(site.link.replace("/?", "/inbox?page=2&"))
            expect(page.get_by_label("Answer")).to_have_value("Call them, ")
            page.get_by_label("Comment").fill("After the restart")
            press(page, "Send answer")
            expect(page.locator(".settled")).to_be_visible()
            assert page.evaluate("localStorage.length") == 0
        finally:
            site.stop()
    assert resume("note") == "Call them, "


@pytest.mark.thorough
def test_an_update_leaves_a_refused_form_its_focus_and_its_choices(page):
    run(flows.shipping, "parcel")
    page.goto("/inbox")
    for label, text in (("Boxes", "0"), ("Fee", "1"), ("City", "Trom")):
        page.get_by_label(label).fill(text)
    page.get_by_label("Speed").select_option("express")
    page.get_by_label("Insured").select_option("Yes")
    page.get_by_label("City").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("boxes")
    run(flows.asking, "later", "Is it urgent?")
    update(page)
    expect(page.locator(".question")).to_have_count(2)
    page.keyboard.type("sø")
    expect(page.get_by_label("City")).to_have_value("Tromsø")
    expect(page.get_by_label("Insured")).to_have_value("true")


@pytest.mark.costly
def test_a_secret_outlasts_an_update_and_is_in_no_draft(page):
    run(flows.banking, "order")
    page.goto("/inbox")
    page.get_by_label("Answer").fill("s3cret-t0ken")
    page.get_by_label("Comment").fill("Mine")
    drafts = page.evaluate("JSON.stringify(localStorage)")
    assert ("Mine" in drafts, "s3cret" in drafts) == (True, False)
    run(flows.asking, "later", "Is it urgent?")
    update(page)
    expect(page.locator(".question")).to_have_count(2)
    expect(page.get_by_label("Answer")).to_have_value("s3cret-t0ken")


@pytest.mark.costly
def test_the_page_says_who_answered_first_and_how(page):
    for exec_id in ("watched", "raced"):
        run(flows.asking, exec_id, f"Is it {exec_id}?")
    page.goto("/inbox")
    watched, raced = (page.locator(".question", has_text=name) for name in ("watched", "raced"))
    own_page = watched.get_attribute("data-source").replace("back=inbox", "")
    answer_elsewhere("watched", False, by="ana", comment="Too dear")
    update(page)
    expect(watched.get_by_role("status")).to_contain_text("Denied by ana")

    page.route("**/answer", lambda route: (answer_elsewhere("raced", True, by="ben"), route.continue_()))
    raced.get_by_label("Comment").fill("Mine")
    press(raced, "Approve")
    expect(raced.get_by_role("alert")).to_have_text(
        "It was already approved by ben. Your answer and comment were not recorded."
    )
    page.goto(own_page)
    expect(page.get_by_role("status")).to_contain_text("Too dear")
    expect(page.get_by_role("button")).to_have_count(0)


@pytest.mark.costly
def test_an_imported_execution_says_why_it_cannot_be_retried(page, site, client):
    Path("outage").touch()
    run(flows.mailing, "order", 1)
    client.executions.export("order", to="order.gz")
    client.executions.delete("order")
    client.executions.import_("order.gz")
    page.goto("/executions/order")
    expect(page.get_by_role("button", name="Retry")).to_be_disabled()
    expect(page.locator("#imported")).to_contain_text("not retried")
    page.get_by_role("button", name="Retry").evaluate("button => button.form.submit()")
    expect(page.get_by_role("alert")).to_contain_text("it was imported")


@pytest.mark.costly
def test_a_replays_question_offers_its_choices_and_shows_its_turn_as_paused(page, ledger):
    run(flows.support, "before")
    in_child(
        lambda: flows.support.with_options(exec_id="after").replay("before", flow_overrides={"order": "B-2"}) and None
    )
    page.goto("/executions/after")
    expect(page.locator(".call .state")).to_have_text(["paused", "ran", "paused"])
    expect(call_row(page, "look_up_order")).to_contain_text('order="B-2"')
    press(page, "Run it and all that follow")
    expect(page.locator(".settled")).to_contain_text("Chosen: run it and all that follow")
    assert resume("after") == "It is settled."
    assert ledger.counts["refund"] == 2
    call_row(page, "look_up_order").click()
    expect(page.locator("#panel .facts")).to_contain_text("Took, with pauses")


@pytest.mark.costly
@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_an_approval_on_postgres_wakes_a_temporal_worker(browser, ledger, monkeypatch):
    temporal = Temporal()
    try:
        monkeypatch.setenv("KITARU_ADK_TEMPORAL", temporal.address)
        monkeypatch.setattr(
            "kitaru_adk.workers.temporal.sweep.Sweep._overdue", lambda self: []
        )  # only a signal will do
        site = Site()
        try:
            with Fleet("--temporal", temporal.address) as fleet, browser.new_context() as context:
                fleet.start(modules=[flows.__name__])
                in_child(lambda: flows.support.with_options(exec_id="order").submit(governed=True) and None)
                page = context.new_page()
                page.goto(site.link.replace("/?", "/executions/order?"))
                expect(page.locator("#status")).to_have_text("waiting")
                assert ledger.counts["refund"] == 0
                press(page, "Approve")
                expect(page.locator("#status")).to_have_text("completed")
                expect(page.locator(".settled")).to_contain_text(f"Approved by {getpass.getuser()}")
        finally:
            site.stop()
    finally:
        temporal.remove()
    assert ledger.counts["refund"] == 1
