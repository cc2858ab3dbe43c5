import contextlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "chat_server.py"


@contextlib.contextmanager
def server():
    """A real process, which ends by `kill -9`."""
    with subprocess.Popen([sys.executable, EXAMPLE, "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


def ask(process, number, text="Where is it?", after=None):
    address, headers = f"{process.url}/chats/demo/messages/{number}", {"Last-Event-ID": after} if after else {}
    with httpx.stream("GET", address, params={"text": text}, headers=headers, timeout=60, trust_env=False) as response:
        fields = {}
        for line in response.iter_lines():
            if line:
                fields.update([line.split(": ", 1)])
            else:
                yield {"kind": fields["event"], "id": fields.get("id"), **json.loads(fields["data"])}
                fields = {}


def of_kind(kind, events):
    return [event for event in events if event["kind"] == kind]


@pytest.mark.costly
def test_an_answer_survives_a_lost_reader_and_a_killed_server(client):
    with server() as process:
        assert process.url.startswith("http://127.0.0.1:")
        with contextlib.closing(ask(process, 1)) as events:
            first = next(events)
        rest = list(ask(process, 1, after=first["id"]))
        assert of_kind("message", ask(process, 1)) == [first, *of_kind("message", rest)]
        assert (first["calls"], rest[0]["results"]) == (["track_order"], [{"place": "Oslo"}])
        assert (rest[-2]["text"], rest[-1]["kind"]) == ("Answer 1: your order is in Oslo.", "done")
        with contextlib.closing(ask(process, 2)) as events:
            cursor = next(events)["id"]
            process.kill()
        assert process.stdout.read().count("Tracking") in (1, 2)  # the second may not have begun
    assert client.executions.get("demo-2").status == "running"

    with server() as process:
        rest = list(ask(process, 2, after=cursor))
        result, answer = of_kind("message", rest)
        assert (result["results"], answer["text"]) == ([{"place": "Oslo"}], "Answer 2: your order is in Oslo.")
        assert "".join(event["text"] for event in of_kind("partial", rest)) == answer["text"]
        assert "another value for 'text'" in next(ask(process, 1, "Something else"))["error"]
        assert "no event 'unknown'" in next(ask(process, 1, after="unknown"))["error"]


def test_live_mode_names_the_missing_credentials(monkeypatch, capsys):
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GEMINI_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--mode", "live", "--port", "0"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "GEMINI_API_KEY" in capsys.readouterr().err
