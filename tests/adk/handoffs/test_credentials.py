import hashlib
import os
import sys
import threading
import time
from urllib.parse import parse_qs, urlparse

import pytest
from fastapi.openapi.models import APIKey, HTTPBase, HTTPBearer, OAuth2
from google.adk.auth import AuthConfig, AuthCredential, OAuth2Auth
from google.adk.tools import FunctionTool, ToolContext
from google.adk.tools.authenticated_function_tool import AuthenticatedFunctionTool
from google.adk.workflow import FunctionNode

import kitaru_adk
from kitaru_adk import KitaruStateError
from kitaru_adk.testing import call
from tests.adk.calls.loopback import serving
from tests.adk.handoffs.desk import agent, desk, give, pending, refund, run_elsewhere, settle, workflow
from tests.adk.handoffs.leaks import leaks
from tests.support.ledger import Ledger
from tests.support.processes import KILLED, die, in_child
from tests.support.services import STRATEGIES

SECRET, CODE, CLIENT_SECRET = "marker-secret-5f1c9a77", "marker-code-0b3e6d21", "marker-client-8c44aa10"
API_KEY = AuthConfig(auth_scheme=APIKey(**{"in": "header", "name": "X-Key"}), credential_key="bank")
BEARER = AuthConfig(auth_scheme=HTTPBearer(), credential_key="bank")
PROOF = {"proof": hashlib.sha256(SECRET.encode()).hexdigest()}


def use(credential):
    """Proof of which secret arrived, without the secret."""
    Ledger().note("use")
    token = credential.api_key or (
        credential.http.credentials.token if credential.http else credential.oauth2.access_token
    )
    return {"proof": hashlib.sha256(str(token).encode()).hexdigest()}


def asking_tool(config):
    def balance(tool_context: ToolContext):
        if credential := tool_context.get_auth_response(config):
            return use(credential)
        tool_context.request_credential(config)
        return {"status": "asked"}

    return FunctionTool(balance)


def in_agent(config):
    return agent(call("balance"), tools=[asking_tool(config)])


def in_authenticated_tool(config):
    def balance(credential):
        return use(credential)

    return agent(call("balance"), tools=[AuthenticatedFunctionTool(func=balance, auth_config=config)])


def in_tool_node(config):
    def no_arguments():
        return {}

    return workflow(no_arguments, asking_tool(config))


def in_function_node(config):
    def balance(ctx):
        return use(ctx.get_auth_response(config))

    return workflow(FunctionNode(func=balance, auth_config=config, rerun_on_resume=True))


@pytest.fixture
def oauth():
    """An authorization-code config, with a token server that accepts its code once."""

    def answer(exchange):
        if parse_qs(exchange.body)["code"] == [CODE] and Ledger().note("exchange") == 1:
            exchange.send({"access_token": SECRET, "token_type": "Bearer", "expires_in": 3600})
        else:
            exchange.send({"error": "invalid_grant"}, 400)

    with serving(answer) as url:
        flows = {"authorizationCode": {"authorizationUrl": f"{url}/auth", "tokenUrl": f"{url}/token", "scopes": {}}}
        client = OAuth2Auth(client_id="shop", client_secret=CLIENT_SECRET, redirect_uri=f"{url}/back")
        raw = AuthCredential(auth_type="oauth2", oauth2=client)
        yield AuthConfig(auth_scheme=OAuth2(flows=flows), raw_auth_credential=raw, credential_key="bank")


def redirect(wait):
    query = parse_qs(urlparse(next(word for word in wait.question.split() if "://" in word)).query)
    return f"{query['redirect_uri'][0]}?code={CODE}&state={query['state'][0]}"


@pytest.mark.thorough(but=3)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("root", "config", "body"),
    [
        (in_agent, API_KEY, "sync"),
        (in_agent, BEARER, "async"),
        (in_tool_node, BEARER, "sync"),
        (in_function_node, API_KEY, "async"),
    ],
)
def test_a_key_from_another_process_reaches_the_tool_and_nothing_else(root, config, body, strategy, ledger):
    flow = desk(lambda: root(config), strategy, body)
    assert run_elsewhere(flow) == "waiting"
    assert pending()[0].secret
    give(SECRET)
    assert run_elsewhere(flow)[-1] == PROOF
    assert flow.with_options(exec_id="y").replay("x").get()[-1] == PROOF
    assert (ledger.calls, leaks(SECRET)) == (["use"], [])


@pytest.mark.thorough(but=3)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("root", [in_agent, in_authenticated_tool, in_tool_node, in_function_node])
def test_an_oauth_code_is_exchanged_once_and_sealed(root, strategy, oauth, ledger):
    flow = desk(lambda: root(oauth), strategy)
    assert run_elsewhere(flow) == "waiting"
    give(redirect)
    assert run_elsewhere(flow)[-1] == PROOF
    assert (ledger.calls, leaks(SECRET, CODE, CLIENT_SECRET)) == (["exchange", "use"], [])


def test_a_token_survives_a_crash_after_its_code_was_spent(oauth, ledger):
    def crash_once(**_):
        if ledger.counts["exchange"] and ledger.note("crash") == 1:
            die()

    def root():
        twice = agent(call("balance"), call("balance"), tools=[asking_tool(oauth)])
        return twice.clone({"before_model_callback": crash_once})

    flow = desk(root)
    flow.run()
    give(redirect)
    assert run_elsewhere(flow) == KILLED
    assert run_elsewhere(flow) == [PROOF, PROOF]
    assert (ledger.counts["exchange"], leaks(SECRET, CODE, CLIENT_SECRET)) == (1, [])


@pytest.mark.parametrize("root", [in_agent, in_function_node])
def test_a_redirect_from_another_sign_in_is_asked_for_again(root, oauth, ledger):
    flow = desk(lambda: root(oauth))
    flow.run()
    give(lambda wait: redirect(wait) + "stale")
    assert (flow.run().status, ledger.calls) == ("waiting", [])
    assert settle(flow, redirect)[-1] == PROOF


def test_an_access_token_needs_no_exchange(oauth, ledger):
    assert settle(desk(lambda: in_agent(oauth)), SECRET) == [PROOF]
    assert ledger.calls == ["use"]


def test_basic_authentication_takes_a_user_and_a_password():
    config = AuthConfig(auth_scheme=HTTPBase(scheme="basic"), credential_key="bank")

    def balance(credential):
        given = credential.http.credentials
        return {"user": given.username, "fits": given.password == f"a:{SECRET}"}

    tools = [AuthenticatedFunctionTool(func=balance, auth_config=config)]
    assert settle(desk(lambda: agent(call("balance"), tools=tools)), f"ann:a:{SECRET}") == [
        {"user": "ann", "fits": True}
    ]
    assert leaks(SECRET) == []


def test_a_key_of_digits_can_be_typed_on_a_terminal():
    def type_it():
        os.setsid()  # away from the terminal of whoever runs the tests
        keyboard, terminal = os.openpty()
        sys.stdin = os.fdopen(terminal)
        handle = desk(lambda: in_agent(API_KEY)).run()

        def keep_typing():  # a password prompt discards what was typed before it
            while True:
                time.sleep(0.05)
                os.write(keyboard, b"12345\n")

        threading.Thread(target=keep_typing, daemon=True).start()
        return handle.wait()

    assert in_child(type_it) == [{"proof": hashlib.sha256(b"12345").hexdigest()}]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_credential_and_a_confirmation_can_be_pending_together(strategy, ledger):
    tools = [asking_tool(API_KEY), FunctionTool(refund, require_confirmation=True)]
    flow = desk(lambda: agent([call("balance"), call("refund", amount=5)], tools=tools), strategy)
    settle(flow, lambda wait: SECRET if wait.secret else True)
    assert sorted(ledger.calls) == ["refund 5", "use"]


def test_a_second_and_different_credential_is_refused():
    desk(lambda: in_agent(API_KEY)).run()
    [wait] = pending()
    for _ in range(2):
        give({"authType": "apiKey", "apiKey": SECRET}, wait)
    with pytest.raises(KitaruStateError, match="answered differently"):
        give({"authType": "apiKey", "apiKey": "another"}, wait)


@pytest.mark.costly
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_secret_state_keys_are_sealed_in_state_and_in_questions(strategy):
    kitaru_adk.configure(secret_state_keys=["pin"])

    def pay(card: dict, tool_context: ToolContext):
        tool_context.state["pin"] = tool_context.state["pin"] + "-next"
        return {"paid": card["pin"] == SECRET}

    tools = [FunctionTool(pay, require_confirmation=True)]
    flow = desk(lambda: agent(call("pay", card={"pin": SECRET, "holder": "Ann"}), tools=tools), strategy)
    assert run_elsewhere(flow, state={"pin": SECRET}) == "waiting"
    assert "Ann" in pending()[0].question
    assert leaks(SECRET) == []
    give(True)
    assert run_elsewhere(flow, state={"pin": SECRET}) == [{"paid": True}]
    assert leaks(SECRET) == []
