"""Speaking to a signer. Each request has a connection of its own, so nothing is tied to a loop, thread or process."""

import asyncio
import contextlib
import functools
import json
import os
import socket
from typing import Any, Final

import pydantic

from kitaru_adk.errors import KitaruBackendError, KitaruStateError
from kitaru_adk.governance.approvals import Approval
from kitaru_adk.governance.authority import DecisionRequest, DecisionResponse, Report, Unreachable
from kitaru_adk.governance.decisions import Decision, GatedCall
from kitaru_adk.governance.signer import messages
from kitaru_adk.runtime import on_new_loop

TIMEOUT_SECONDS: Final = 30.0
_TIMEOUT_SLICES: Final = 10
_RESEND_PAUSES: Final = (0.02, 0.2, 0.8)

_adapter: Final = functools.cache(pydantic.TypeAdapter)


class Refused(KitaruStateError):
    """The signer is there and says no, which denies a call even in open mode."""


class _CutOff(Unreachable):
    """The request may have been applied."""


class SignerClient:
    """The `Authority` of an agent whose policy, approvals and evidence a signer owns."""

    def __init__(self, socket_path: str | os.PathLike[str], *, timeout: float = TIMEOUT_SECONDS) -> None:
        self.path, self._timeout = messages.socket_path(socket_path), timeout

    @property
    def options(self) -> list[str]:
        return ["--signer", self.path]

    async def untrusted_tools(self) -> list[str]:
        tools: list[str] = await self.request(messages.UntrustedTools(), list[str])
        return tools

    async def judge(self, call: GatedCall) -> Decision:
        decision: Decision = await self.request(messages.Judge(call=call), Decision)
        return decision

    async def decide(self, request: DecisionRequest) -> DecisionResponse:
        response: DecisionResponse = await self.request(messages.Decide(request=request), DecisionResponse)
        return response

    async def is_pending(self, approval_id: str) -> bool:
        return bool(await self.request(messages.IsPending(approval_id=approval_id), bool))

    async def withdraw(self, approval_id: str) -> None:
        await self.request(messages.Withdraw(approval_id=approval_id), None)

    async def screen(self, call: GatedCall, result: dict[str, Any]) -> Decision | None:
        decision: Decision | None = await self.request(messages.Screen(call=call, result=result), Decision | None)
        return decision

    async def record(self, report: Report) -> None:
        await self.request(messages.Record(report=report), None)

    async def close(self, run_id: str) -> None:
        await self.request(messages.Close(run_id=run_id), None)

    async def request(self, action: messages.Action, result_type: Any) -> Any:
        exchange = asyncio.create_task(self._deliver(messages.request_line(action)))
        try:
            # In slices, so that a sync tool that blocks this loop for minutes does not pass for an outage.
            for _ in range(_TIMEOUT_SLICES):
                await asyncio.wait([exchange], timeout=self._timeout / _TIMEOUT_SLICES)
                if exchange.done():
                    return self._result(exchange.result(), result_type)
        finally:
            exchange.cancel()
        raise Unreachable(f"the signer at {self.path} gave no answer in {self._timeout:g} s")

    async def _deliver(self, line: bytes) -> bytes:
        try:
            return await self._exchange(line)
        except _CutOff:
            # A signer that is back in time knows the request by its id, and repeats the reply that was lost.
            for pause in _RESEND_PAUSES:
                await asyncio.sleep(pause)
                with contextlib.suppress(Unreachable):
                    return await self._exchange(line)
            raise

    async def _exchange(self, line: bytes) -> bytes:
        loop, reply = asyncio.get_running_loop(), bytearray()
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            await self._connect(connection)
            with contextlib.suppress(OSError):  # a signer may refuse before it has read, and that must not be missed
                await loop.sock_sendall(connection, line)
            with contextlib.suppress(OSError):
                while not reply.endswith(b"\n") and (chunk := await loop.sock_recv(connection, 2**18)):
                    reply += chunk
        if not reply.endswith(b"\n"):
            raise _CutOff(f"the signer at {self.path} closed the connection before it had answered")
        return bytes(reply)

    async def _connect(self, connection: socket.socket) -> None:
        while True:
            try:
                return connection.connect(self.path)
            except BlockingIOError:  # its queue is full, which asyncio's own connect mistakes for success
                await asyncio.sleep(0.01)
            except PermissionError:
                raise Refused(
                    f"This user may not open the signer's socket {self.path}. Let it enter the socket's folder."
                ) from None
            except OSError as error:
                raise Unreachable(f"the signer at {self.path} is not running ({error.strerror})") from None

    def _result(self, line: bytes, result_type: Any) -> Any:
        try:
            reply = messages.Reply.model_validate(json.loads(line))
            if reply.refusal is None:
                return _adapter(result_type).validate_python(reply.result)
        except (ValueError, RecursionError):
            raise Refused(
                f"The reply from {self.path} cannot be read. Check that a signer of this release listens there."
            ) from None
        raise Refused(f"The signer refused: {reply.refusal}")


class SignerApprovals:
    """A signer's approvals, as this process's OS user may see and answer them."""

    def __init__(self, socket_path: str | os.PathLike[str]) -> None:
        self._client = SignerClient(socket_path)

    def list(self, *, pending_only: bool = True) -> list[Approval]:
        found: list[Approval] = self._request(messages.ListApprovals(pending_only=pending_only), list[Approval])
        return found

    def get(self, approval_id: str) -> Approval:
        approval: Approval = self._request(messages.GetApproval(approval_id=approval_id), Approval)
        return approval

    def answer(self, approval_id: str, is_approved: bool, *, comment: str | None = None) -> Approval:
        action = messages.Answer(approval_id=approval_id, is_approved=is_approved, comment=comment)
        approval: Approval = self._request(action, Approval)
        return approval

    def _request(self, action: messages.Action, result_type: Any) -> Any:
        try:
            return on_new_loop(self._client.request(action, result_type))
        except Unreachable as outage:
            raise KitaruBackendError(
                f"The approvals cannot be reached: {outage}. Check the path, or start `kitaru-adk signer serve`."
            ) from None
