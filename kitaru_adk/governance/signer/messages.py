"""What a signer and its clients say: on each connection, one line of JSON each way."""

import dataclasses
import json
import os
import secrets
import sys
from typing import Annotated, Any, Final, Literal

import pydantic

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.governance.authority import DecisionRequest, Report
from kitaru_adk.governance.decisions import GatedCall

MAX_REQUEST_BYTES: Final = 8 * 2**20
TOO_LARGE: Final = f"The message is larger than the signer's limit of {MAX_REQUEST_BYTES // 2**20} MiB."
_MAX_PATH_BYTES: Final = 107 if sys.platform == "linux" else 103


class Message(pydantic.BaseModel, extra="forbid", allow_inf_nan=False, defer_build=True):
    pass


class UntrustedTools(Message):
    op: Literal["untrusted_tools"] = "untrusted_tools"


class Judge(Message):
    op: Literal["judge"] = "judge"
    call: GatedCall


class Decide(Message):
    op: Literal["decide"] = "decide"
    request: DecisionRequest


class IsPending(Message):
    op: Literal["is_pending"] = "is_pending"
    approval_id: str


class Withdraw(Message):
    op: Literal["withdraw"] = "withdraw"
    approval_id: str


class Screen(Message):
    op: Literal["screen"] = "screen"
    call: GatedCall
    result: dict[str, Any]


class Record(Message):
    op: Literal["record"] = "record"
    report: Report


class Close(Message):
    op: Literal["close"] = "close"
    run_id: str


class ListApprovals(Message):
    op: Literal["list"] = "list"
    pending_only: pydantic.StrictBool


class GetApproval(Message):
    op: Literal["get"] = "get"
    approval_id: str


class Answer(Message):
    op: Literal["answer"] = "answer"
    approval_id: str
    is_approved: pydantic.StrictBool
    comment: str | None = None


AgentAction = UntrustedTools | Judge | Decide | IsPending | Withdraw | Screen | Record | Close
Action = AgentAction | ListApprovals | GetApproval | Answer


class Request(Message):
    """It has no field for the sender, whom the kernel names."""

    id: str
    action: Annotated[Action, pydantic.Field(discriminator="op")]


class Reply(Message):
    result: Any = None
    refusal: str | None = None


def request_line(action: Action) -> bytes:
    try:
        line = encode({"id": secrets.token_hex(16), "action": action})
    except (ValueError, TypeError, RecursionError) as error:
        raise KitaruUsageError(f"The message cannot be sent to the signer: {error}") from None
    if len(line) > MAX_REQUEST_BYTES:
        raise KitaruUsageError(f"{TOO_LARGE} Keep large content in an artifact, and pass its name.")
    return line


def parse_request(line: bytes) -> Request:
    try:
        return Request.model_validate(json.loads(line))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'the message'}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON: {error}"
    raise KitaruUsageError(f"The request cannot be read ({cause[:300]}). Use one release of kitaru-adk on both sides.")


def encode(message: Any) -> bytes:
    """With the standard library's JSON, which keeps NaN, integers of over 64 bits and lone surrogates."""
    text = json.dumps(message, ensure_ascii=False, separators=(",", ":"), default=_fields)
    return text.encode(errors="surrogatepass") + b"\n"


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Message) or dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


def socket_path(given: str | os.PathLike[str]) -> str:
    """Absolute, so that it means the same after a change of folder and in a command for someone else."""
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text or "://" in text:
        raise KitaruUsageError(f"A signer is named by the path of its Unix socket; got {given!r}.")
    path = os.path.abspath(os.path.expanduser(text))
    if len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise KitaruUsageError(
            f"The socket's path {path} is longer than the system's limit of {_MAX_PATH_BYTES} bytes. "
            "Choose a shorter one."
        )
    return path
