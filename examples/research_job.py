"""A nightly research job: a child for each of 50 topics, one model quota for all, and an editor's webhook."""

import argparse
import subprocess
import sys
from datetime import UTC, datetime

import modes
from google.adk.agents import LlmAgent
from google.adk.runners import InMemoryRunner
from google.genai.errors import ClientError
from pydantic import BaseModel

from kitaru_adk import (
    ADKCallCheckpointPolicy,
    ADKRunRequest,
    KitaruADKRunner,
    KitaruClient,
    RateLimit,
    Schedule,
    flow,
    gather,
    wait,
)
from kitaru_adk.testing import ScriptedModel, last_user_text

FIELDS = [
    "batteries",
    "desalination",
    "fusion",
    "geothermal",
    "heat pumps",
    "hydrogen",
    "rail",
    "solar",
    "steel",
    "wind",
]
ANGLES = ["cost", "history", "risks", "rivals", "supply"]

over_quota = {"fusion: cost"}


def scripted_reply(request):
    """It refuses one request, as a provider does that others share. That call is retried with no code of ours."""
    if (topic := last_user_text(request)) in over_quota:
        over_quota.remove(topic)
        return ClientError(429, {"error": {"status": "RESOURCE_EXHAUSTED"}})
    return f"A finding on {topic}."


class Review(BaseModel):
    editor: str
    publish: bool


@flow
async def research(topic: str, live: bool) -> str:
    model = modes.GEMINI if live else ScriptedModel(scripted_reply)
    quota = RateLimit("gemini", calls=10, per=60) if live else RateLimit("scripted", calls=20, per=1)
    runner = KitaruADKRunner(
        InMemoryRunner(agent=LlmAgent(name="researcher", model=model, instruction="Give one finding, in a sentence.")),
        call_checkpoint_policy=ADKCallCheckpointPolicy(model_checkpoint_config={"rate_limit": quota}),
    )
    return (await runner.run(ADKRunRequest(user_id="desk", session_id=topic, message=topic))).final_text


@flow(schedule=Schedule("0 3 * * *", timezone="UTC", deadline=20 * 3600))
def nightly_report(tick: datetime, live: bool = False) -> str:
    children = [research.submit(f"{field}: {angle}", live) for field in FIELDS for angle in ANGLES]
    findings = [result for result in gather(*children, return_exceptions=True) if isinstance(result, str)]
    review = wait(name="review", schema=Review, expires_in=12 * 3600, default=None)
    verdict = f"published by {review.editor}" if review and review.publish else "held back"
    return f"{len(findings)} findings for {tick:%Y-%m-%d}, {verdict}"


def on_webhook(exec_id: str, delivery_id: str, body: dict) -> None:
    """What a web handler would do. It may come before the flow asks, and more than once."""
    KitaruClient().executions.send(exec_id, "review", body, key=delivery_id)


def main() -> None:
    live = modes.parse_arguments(argparse.ArgumentParser(description=__doc__)).mode == "live"
    executions = KitaruClient().executions

    handle = nightly_report.with_options(deadline=1800).submit(datetime.now(UTC), live)  # a worker would, at 03:00
    for _ in range(2):
        on_webhook(handle.exec_id, "delivery-1", {"editor": "the night desk", "publish": True})
    print(f"Submitted {handle.exec_id}. Its webhook came early, and twice. Starting a worker.", flush=True)

    command = [sys.executable, "-m", "kitaru_adk", "worker", __file__]
    with subprocess.Popen(command) as worker:  # it logs each ending to standard error
        try:
            print("Result:", handle.wait())
        finally:
            worker.terminate()

    job = executions.get(handle.exec_id)
    calls = [call for child in job.children for call in child.checkpoints if call.kind == "model"]
    print(f"Children: {len(job.children)}")
    print(f"Model calls: {len(calls)}, of which {sum(call.attempts > 1 for call in calls)} had to be retried")
    print(f"Tokens, with the children's: {job.usage.total_tokens}")
    print(f"Messages taken: {len(job.messages)}")
    print(f"Try: kitaru-adk executions list --parent {job.exec_id}, and kitaru-adk schedules list")


if __name__ == "__main__":
    main()
