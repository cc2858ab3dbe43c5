"""Children, schedules, messages and deadlines on the pages."""

import contextlib
from datetime import timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kitaru_adk import KitaruClient, KitaruExecutionError, Schedule, configure, flow
from kitaru_adk.store import open_store
from kitaru_adk.workers.worker import Worker
from tests.dashboard import flows
from tests.dashboard.site import call_row, press, resume, run, update
from tests.dashboard.test_server import fields_of
from tests.runtime.children import family
from tests.support.processes import Child, in_child, wait_until


def work_on(exec_id):
    def child():
        with contextlib.suppress(KitaruExecutionError):
            KitaruClient().executions.resume(exec_id)

    in_child(child)


@pytest.mark.costly
@pytest.mark.thorough(but=1)
@pytest.mark.both_stores
def test_a_parent_shows_its_children_and_their_tokens_and_they_lead_back(page, client):
    Path("outage").touch()
    Path("power-cut").touch()
    run(flows.delegating, "top")
    run(flows.counting, "stranger")
    chatted, mailed, asked, charged = (child.exec_id for child in client.executions.get("top").children)
    for exec_id in (chatted, mailed, asked, charged):
        work_on(exec_id)

    page.goto("/overview?flow=delegating")
    expect(page.locator("#child-flows .state")).to_have_text(["waiting", "crashed", "completed", "failed"])
    page.locator("#child-flows").get_by_role("link", name="chatting").click()
    expect(page.locator(".figures")).to_contain_text("1,150")

    page.goto("/executions/top")
    expect(page.locator("#children tr .state")).to_have_text(["crashed", "failed", "waiting", "completed"])
    expect(page.locator("#children .preview")).to_contain_text(["The mail server is away", "May I?"])
    expect(page.locator("#spent")).to_contain_text("with its children1,150 tokens")
    expect(page.locator(".call .state")).to_have_text(["ran"] * 4)
    call_row(page, "mailing").click()
    press(page, "Replay from here")
    expect(page.locator("dialog li b")).to_have_text(["mailing", "asking", "charging"])
    expect(page.locator("dialog")).to_contain_text("runs all its calls again")
    page.keyboard.press("Escape")
    page.locator("#panel").get_by_role("link", name=mailed).click()
    page.locator("#summary").get_by_role("link", name="top", exact=True).click()

    page.locator("#children").get_by_role("link", name="failed 2").click()
    expect(page.locator("#executions a.id")).to_have_text([charged, mailed])
    page.get_by_role("link", name="all").click()
    expect(page.locator("#executions a.id")).to_have_text([charged, asked, mailed, chatted])


def test_retrying_a_parent_runs_only_the_child_that_failed_it(site, client, ledger):
    def fail():
        family.break_bank(2)
        family.pay_all.with_options(exec_id="top").run([1, 2])
        family.work_off()
        family.break_bank()

    in_child(fail)
    site.sign_in()
    text = site.http.get("/executions/top").text
    assert '<b>gather</b></a> <span class="preview">2 children<' in text
    site.http.post("/retry", data=fields_of(text))
    in_child(family.work_off)
    assert client.executions.get("top").result == [10, 20]
    assert (ledger.counts["charge 1"], ledger.counts["charge 2"]) == (1, 2)


@pytest.mark.costly
def test_the_overview_lists_schedules_and_says_when_no_worker_has_one(page):
    yearly = flow(name="<b>yearly", schedule=Schedule("0 3 1 1 *", timezone="Asia/Tokyo"))(lambda tick: None)
    often = flow(name="often", schedule=Schedule("* * * * * *"))(lambda tick: None)

    def serve():
        with Worker(open_store(), [yearly._definition, often._definition], 1):
            wait_until(Path("stop").exists)

    worker = Child(serve)
    try:
        rows = page.locator("#schedules tbody tr")
        wait_until(lambda: page.goto("/overview") and rows.locator(".state").count())
        expect(rows.first.locator("td")).to_contain_text(["<b>yearly", "0 3 1 1 * Asia/Tokyo", "none yet", "(in "])
    finally:
        Path("stop").touch()
        worker.result()
    update(page)
    expect(rows).to_contain_text(["no worker", "no worker"])
    rows.last.locator("td:has(.state) a").click()
    expect(page.locator("h1")).to_contain_text("often-")


@pytest.mark.thorough
def test_a_wait_that_has_a_message_has_no_form_and_a_misfit_says_why(page, client):
    run(flows.collecting, "x")
    client.executions.send("x", "count", "<i>many" * 1000, key="evt-1")
    page.goto("/executions/x")
    for part in ("set aside", "<i>many", "evt-1", "(integer)"):
        expect(page.locator("#messages")).to_contain_text(part)
    with page.expect_download() as started:
        page.locator("#messages").get_by_role("link", name="Download").click()
    assert Path(started.value.path()).read_text() == "<i>many" * 1000

    client.executions.send("x", "count", 7)
    update(page)
    expect(page.locator(".settled")).to_contain_text("Answered by a message")
    expect(page.get_by_role("button", name="Send answer")).to_have_count(0)
    resume("x")
    update(page)
    expect(page.get_by_role("button", name="Send answer")).to_have_count(1)
    expect(page.locator(".settled .value")).to_have_text("7")
    expect(page.locator("#messages li")).to_have_count(1)


def test_a_secret_in_a_message_is_on_no_page(site, client):
    def start_and_send():
        configure(secret_state_keys=["token"])
        flows.collecting.with_options(exec_id="x").run()
        for name in ("count", "other"):
            KitaruClient().executions.send("x", name, {"token": "s3cret-t0ken"})

    in_child(start_and_send)
    site.sign_in()
    paths = ("/executions/x", "/download?execution=x&message=0", "/download?execution=x&message=1")
    texts = [site.http.get(path).raise_for_status().text for path in paths]
    assert "set aside" in texts[0] and not any("s3cret" in text for text in texts)


@pytest.mark.thorough
def test_a_delayed_start_and_a_missed_deadline_are_named(page):
    def submit():
        flows.counting.with_options(exec_id="later", start_at=timedelta(days=3, hours=1)).submit()
        flows.counting.with_options(exec_id="late", deadline=1e-6).submit()
        KitaruClient().executions.recover()

    in_child(submit)
    page.goto("/")
    expect(page.locator("#execution-late")).to_contain_text("missed its deadline")
    page.goto("/executions/late")
    expect(page.locator("#deadline dt")).to_have_text("Missed deadline")
    page.goto("/executions/later")
    expect(page.locator(".facts > div", has_text="Starts")).to_contain_text("in 3 days")
