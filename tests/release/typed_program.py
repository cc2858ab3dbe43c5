"""What a type checker tells users. mypy checks this file with the source, and nothing runs it."""

from typing import assert_type

from google.adk.events.event import Event
from pydantic import BaseModel

from kitaru_adk import ADKRunRequest, ADKRunResult, FlowHandle, KitaruADKRunner, checkpoint, flow, wait


class Refund(BaseModel):
    amount: int


@checkpoint(retries=2)
def quote(order: str) -> int:
    return len(order)


@flow
def plain(order: str) -> Refund:
    assert_type(quote(order), int)
    assert_type(wait(schema=list[str]), list[str])
    assert_type(wait(schema=Refund, expires_in=60, default=None), Refund | None)
    return assert_type(wait(schema=Refund), Refund)


@flow(retries=1)
async def awaited(order: str) -> list[str]:
    return [order]


async def use(runner: KitaruADKRunner, request: ADKRunRequest) -> None:
    assert_type(plain.run("A-17"), FlowHandle[Refund])
    assert_type(plain.with_options(exec_id="a").submit("A-17").wait(), Refund)
    assert_type((await awaited.run_async("A-17")).get(), list[str])
    assert_type(await awaited.replay("a").wait_async(), list[str])
    plain.run(17)  # type: ignore[arg-type]
    for recorded in plain.run("A-17").events():
        assert_type(recorded, Event)
    async for event in awaited.stream("A-17"):
        assert_type(event, Event)
    async for item in runner.run_stream(request):
        assert_type(item, Event | ADKRunResult)
