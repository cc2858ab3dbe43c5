import http.server
import json
import threading
import zipfile

import pytest

from tests.examples import scripts

LOOKUP, PAYOUT = "ran look_up_applicant for L-204", "ran pay_out_loan of $25,000 to L-204"


def environment(**variables):
    kept = scripts.without_credentials()
    return {name: value for name, value in kept.items() if not name.startswith("AXONFLOW_")} | variables


def tools_that_ran(run):
    return [line.strip() for line in run.out.splitlines() if line.startswith("   ran ")]


@pytest.mark.costly
def test_the_desk_masks_denies_asks_and_leaves_evidence_that_verifies(tmp_path):
    run = scripts.run("loan_desk.py", env=environment())
    assert (run.code, run.err) == (0, "")
    _, masked, denied, asked, approved, _, verified = run.out.split("\n\n")
    assert "742" in masked and "536-90-4399" not in run.out and "applicant@example.com" not in run.out
    assert "The desk lends at most $50,000" in denied
    assert "need a loan officer" in asked
    assert PAYOUT in approved and "$25,000 is in your account." in approved
    assert tools_that_ran(run) == [LOOKUP, PAYOUT]
    assert "verified: every record" in verified
    [bundle] = tmp_path.glob(".kitaru/loan-*.zip")
    with zipfile.ZipFile(bundle) as files:
        assert b"large-loan" in files.read("records.jsonl")


@pytest.mark.costly
def test_axonflow_decides_too_when_its_endpoint_is_set():
    clients = set()

    class Platform(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            clients.add(self.headers["X-Client-ID"])
            is_allowed = body.get("statement") != "look_up_applicant"
            answer = {"context_id": "c", "approved": True, "allowed": is_allowed}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer | ({} if is_allowed else {"block_reason": "No lookups"})).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Platform) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        env = environment(AXONFLOW_ENDPOINT=address, AXONFLOW_CLIENT_ID="desk", NO_PROXY="*")
        process = scripts.Forked("loan_desk.py", env=env)  # before this process has a thread
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            run = process.finish()
        finally:
            server.shutdown()
    assert run.code == 0, run.out + run.err
    assert "[AxonFlow] No lookups" in run.out
    assert (tools_that_ran(run), clients) == ([PAYOUT], {"desk"})


def test_live_mode_without_credentials_says_so():
    run = scripts.run("loan_desk.py", "--mode", "live", env=environment())
    assert (run.code, run.out) == (2, "")
    assert "GEMINI_API_KEY" in run.err
