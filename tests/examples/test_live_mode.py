import http.server
import json
import os
import threading

import pytest

from kitaru_adk import KitaruUsageError, require_google_credentials
from tests.examples import scripts
from tests.examples.test_offline import REFUND_LEDGER


@pytest.mark.parametrize("script", scripts.SCRIPTS)
def test_live_mode_without_credentials_says_so_in_one_line(store, script):
    run = scripts.run(script, "--mode", "live")
    [line] = run.err.splitlines()
    assert (run.code, run.out) == (2, "")
    assert "GEMINI_API_KEY" in line
    assert not store.exists()


@pytest.mark.costly
def test_the_live_refund_counts_the_requests_that_reach_the_provider():
    answers = [
        {"functionCall": {"name": "look_up_order", "args": {"order_id": "A-17"}}},
        {"functionCall": {"name": "issue_refund", "args": {"order_id": "A-17", "amount": 40}}},
        {"text": "Refunded."},
    ]

    class Gemini(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            candidate = {"content": {"role": "model", "parts": [answers.pop(0)]}, "finishReason": "STOP"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"candidates": [candidate]}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Gemini) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        env = scripts.without_credentials(GEMINI_API_KEY="not-a-key", GOOGLE_GEMINI_BASE_URL=address, NO_PROXY="*")
        process = scripts.Forked("refund_flow.py", "--mode", "live", env=env)  # before this process has a thread
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            run = process.finish()
        finally:
            server.shutdown()
    assert run.code == 0, run.out + run.err
    assert (scripts.ledger_rows(run.out), answers) == (REFUND_LEDGER, [])


@pytest.fixture
def live():
    try:
        require_google_credentials()
    except KitaruUsageError as error:
        pytest.skip(str(error))

    def run(script):
        finished = scripts.run_in_new_python(script, "--mode", "live", env=dict(os.environ))
        assert finished.code == 0, finished.out + finished.err
        return finished.out

    return run


@pytest.mark.live_gemini
def test_gemini_pays_the_refund_once(live):
    rows = scripts.ledger_rows(live("refund_flow.py"))
    assert rows["issue_refund"] == REFUND_LEDGER["issue_refund"]
    assert rows["model"][3] == 0


@pytest.mark.live_gemini
def test_gemini_tracks_the_parcel(live):
    assert "Friday" in live("google_adk_adapter.py")


@pytest.mark.live_gemini
def test_gemini_cancels_the_order_once(live):
    assert live("google_adk_workflow.py").count("ran cancel_order") == 1
