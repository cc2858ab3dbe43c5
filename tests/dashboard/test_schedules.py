from kitaru_adk import Schedule, flow, wait
from kitaru_adk.store import open_store
from kitaru_adk.workers.worker import Worker
from tests.dashboard.site import run
from tests.support.processes import in_child


def test_the_overview_lists_a_schedule_that_has_not_run_yet(site):
    nightly = flow(name="<b>nightly", schedule=Schedule("0 3 1 1 *", timezone="Asia/Tokyo"))(lambda tick: None)

    def overview_with_a_worker():
        with Worker(open_store(), [nightly._definition], 1):
            site.sign_in()
            return site.http.get("/overview").text

    text = in_child(overview_with_a_worker)
    assert all(part in text for part in ("&lt;b&gt;nightly", "0 3 1 1 *", "Asia/Tokyo", "none yet"))
    assert "no worker" not in text
    site.sign_in()
    assert "no worker" in site.http.get("/overview").text


def test_an_executions_page_shows_the_messages_that_were_set_aside(site, client):
    run(flow(name="main")(lambda: wait(name="count", schema=int)), "x")
    client.executions.send("x", "count", "<i>many", key="evt-1")
    site.sign_in()
    text = site.http.get("/executions/x").text
    assert all(part in text for part in ("set aside", "&lt;i&gt;many", "evt-1", "(integer)"))
