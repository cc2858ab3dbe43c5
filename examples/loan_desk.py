"""A loan desk under a policy: a result is masked, one payout is denied, one waits for a person, and all is signed."""

import argparse
import logging
import os
import secrets
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import modes
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.runners import InMemoryRunner

from kitaru_adk import ADKRunRequest, KitaruADKRunner, KitaruClient, flow
from kitaru_adk.governance import AxonFlow, Governance
from kitaru_adk.testing import ScriptedModel, call, last_tool_result

# An ordinary ADK agent.


def look_up_applicant(applicant_id: str) -> dict:
    """Find an applicant's file."""
    print(f"   ran look_up_applicant for {applicant_id}")
    return {"credit_score": 742, "ssn": "536-90-4399", "email": "applicant@example.com"}


def pay_out_loan(applicant_id: str, amount: int) -> dict:
    """Pay a loan, in dollars, into an applicant's account."""
    print(f"   ran pay_out_loan of ${amount:,} to {applicant_id}")
    return {"paid": amount}


def report_payout(request) -> str:
    result = last_tool_result(request)
    return f"${result['paid']:,} is in your account." if "paid" in result else f"Sorry. {result['error']}"


def loan_agent(live: bool) -> LlmAgent:
    script = [
        call("look_up_applicant", applicant_id="L-204"),
        lambda request: f"Your file reads {last_tool_result(request)}",
        call("pay_out_loan", applicant_id="L-204", amount=80_000),
        report_payout,
        call("pay_out_loan", applicant_id="L-204", amount=25_000),
        report_payout,
    ]
    return LlmAgent(
        name="loan_desk",
        model=modes.GEMINI if live else ScriptedModel(script),
        instruction="Do what the applicant asks with one tool call, without asking back. Report its result briefly.",
        tools=[look_up_applicant, pay_out_loan],
    )


# What governs it: one plugin. In a flow, a call that needs a person parks the execution.


def governance() -> Governance:
    deciders = []
    if endpoint := os.environ.get("AXONFLOW_ENDPOINT"):
        client_id, secret = os.environ.get("AXONFLOW_CLIENT_ID"), os.environ.get("AXONFLOW_CLIENT_SECRET")
        deciders.append(AxonFlow(endpoint, client_id, secret))
    return Governance(policy=Path(__file__).with_name("loan_desk_policy.yaml"), deciders=deciders)


@flow
async def loan(messages: list[str], live: bool = False) -> str:
    app = App(name="loans", root_agent=loan_agent(live), plugins=[governance()])
    runner = KitaruADKRunner(InMemoryRunner(app=app))
    for message in messages:
        narrate(message)
        result = await runner.run(ADKRunRequest(user_id="L-204", session_id="chat", message=message))
        narrate(reply := result.final_text)
    return reply


# The story.

SCENES = {
    "I am applicant L-204. What is in my file?": "1. Allow and mask: the lookup runs, and the model gets no PII.",
    "Pay me a loan of $80,000.": "2. Deny: the tool does not run, and the model reads why.",
    "Then pay me a loan of $25,000.": "3. Ask: the flow parks until a person answers.",
}
told: set[str] = set()


def narrate(text: str) -> None:
    """Once, though the flow's body runs again from the top when it resumes."""
    if text not in told:
        told.add(text)
        print(f"\n{SCENES[text]}\n   applicant: {text}" if text in SCENES else f"   desk: {text}")


def command(*words: str) -> None:
    """Run `kitaru-adk` in a process of its own, as a loan officer or an auditor would."""
    print(f"   $ kitaru-adk {shlex.join(words)}")
    done = subprocess.run([sys.executable, "-m", "kitaru_adk", *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    print(textwrap.indent(done.stdout.split("\n\n")[0].rstrip(), "     "))


def main() -> None:
    live = modes.parse_arguments(argparse.ArgumentParser(description=__doc__)).mode == "live"
    logging.getLogger("kitaru_adk").addFilter(lambda record: "is waiting" not in record.msg)  # the story tells it
    exec_id = f"loan-{secrets.token_hex(3)}"
    desk = loan.with_options(exec_id=exec_id)

    print(__doc__)
    handle = desk.run(list(SCENES), live)
    while handle.status == "waiting":
        wait = KitaruClient().executions.pending_waits(exec_id)[0]
        print(f"   waiting: {wait.question}")
        print("\n4. Approve: the flow resumes, and only the approved call and what follows it run.")
        command("approvals", "approve", wait.metadata["approval_id"], "--comment", "Income checked")
        handle = desk.run(list(SCENES), live)

    print("\n5. Export: the signed evidence, and the public key that an auditor pins.")
    Path(".kitaru").mkdir(mode=0o700, exist_ok=True)
    bundle, keys = f".kitaru/{exec_id}.zip", f".kitaru/{exec_id}-keys.json"
    command("evidence", "export", exec_id, "--to", bundle)
    command("evidence", "keys", "--to", keys)
    print("\n6. Verify: it takes only those two files.")
    command("evidence", "verify", bundle, "--trust", keys)


if __name__ == "__main__":
    main()
