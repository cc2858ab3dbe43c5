"""What goes into a turn and what comes out of it."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar, Final, Literal, Self

from google.genai import types
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer, field_validator, model_validator

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import Usage, priced


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)


class ADKRunRequest(_Record):
    """One turn for `KitaruADKRunner` to run: a user's message to a session, which is created if it does not exist."""

    user_id: str
    session_id: str
    message: Any
    """A `Content` or a string."""
    initial_state: dict[str, Any] | None = None
    """The state of the session, if it has to be created."""
    run_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for `Runner.run_async`."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """Attached to the turn's checkpoint."""

    @field_validator("user_id", "session_id")
    @classmethod
    def _not_blank(cls, value: str) -> str:
        if not value.strip():
            raise ValueError("must not be blank")
        return value

    @field_validator("run_kwargs")
    @classmethod
    def _no_clash(cls, run_kwargs: dict[str, Any]) -> dict[str, Any]:
        if clashes := run_kwargs.keys() & {"user_id", "session_id", "new_message"}:
            raise ValueError(f"may not hold {min(clashes)}, which the request's own fields supply")
        return run_kwargs


class ADKHandoffRequest(_Record):
    """Something that the agent needs from a person before it can go on."""

    kind: Literal["tool_confirmation", "credential_request", "human_input"]
    event_id: str | None = None
    invocation_id: str | None = None
    author: str | None = None
    function_call_id: str | None = None
    """The original call, or the interrupt."""
    request_function_call_id: str | None = None
    """ADK's request, to which the answer is addressed."""
    tool_name: str | None = None
    tool_args: dict[str, Any] | None = None
    message: str | None = None
    payload: Any = None
    auth_config: dict[str, Any] | None = None
    response_schema: Any = None


class ADKCallRecord(_Record):
    """One model call or tool call of a turn: whether it ran or was reused, why, and how long it took."""

    kind: Literal["model", "tool"]
    name: str
    status: Literal["executed", "reused", "untracked", "failed", "denied"]
    reason: str | None = None
    duration_ms: float | None = None


class ADKUsageSummary(_Record):
    """The tokens of a turn's model calls, added up."""

    model_name: str | None = None
    """The model that was called last."""
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_input_tokens: int = 0
    reasoning_tokens: int = 0


class ADKRunResult(_Record):
    """What a turn gave: its reply (`final_text`), events, calls and token usage.

    With the status "requires_action", `handoffs` holds what the agent needs from a person before it can go on.
    """

    # These tell of one attempt. A checkpoint that is given the result must find its record on the next.
    __unkeyed_fields__: ClassVar[frozenset[str]] = frozenset({"session_id", "calls", "warnings", "model_calls"})

    status: Literal["completed", "requires_action", "failed"]
    final_output: Any = None
    """The `Content` of the last final response."""
    session_id: str | None = None
    events: list[dict[str, Any]] = Field(default_factory=list)
    handoffs: list[ADKHandoffRequest] = Field(default_factory=list)
    calls: list[ADKCallRecord] = Field(default_factory=list)
    """Recorded calls in the order they started, then those that were not recorded."""
    state_delta: dict[str, Any] = Field(default_factory=dict)
    usage: ADKUsageSummary = Field(default_factory=ADKUsageSummary)
    model_calls: list[ADKUsageSummary] = Field(default_factory=list, repr=False)
    """The tokens of each model call, which list prices go by. Empty if the runner has a `cost_calculator`."""
    estimated_cost_usd: float | None = None
    """From the runner's `cost_calculator`, else from list prices. None if a model has no price."""
    warnings: list[str] = Field(default_factory=list)
    error_code: str | None = None
    """With the status "failed": what the model gave in place of an answer, such as "MALFORMED_FUNCTION_CALL"."""
    error_message: str | None = None

    @property
    def final_text(self) -> str:
        """The whole text of `final_output`, without the model's thoughts."""
        return text_of(self.final_output)

    @field_serializer("estimated_cost_usd")
    def _cost_as_it_reads(self, _: float | None) -> float | None:
        return self.estimated_cost_usd

    @model_validator(mode="after")
    def _without_a_dumped_list_price(self) -> Self:
        if self.model_calls:
            vars(self)["estimated_cost_usd"] = None
        return self

    @field_validator("final_output")
    @classmethod
    def _content_from_its_dump(cls, value: Any) -> Any:
        """So that a result that went through JSON has its `Content` again. A dump spells out every field."""
        if isinstance(value, dict) and value.keys() == {"role", "parts"}:
            with contextlib.suppress(ValidationError):
                content = types.Content.model_validate(value)
                if value in (content.model_dump(), content.model_dump(mode="json")):
                    return content
        return value


def _estimated_cost(result: ADKRunResult) -> float | None:
    """The turn's cost in US dollars, from the `cost_calculator` or else from list prices. None if it is not known."""
    calculated: float | None = vars(result)["estimated_cost_usd"]
    if calculated is not None or not result.model_calls:
        return calculated
    return Usage.total(priced(vars(call)) for call in result.model_calls).cost_usd


def _set_estimated_cost(result: ADKRunResult, cost: float | None) -> None:
    vars(result).update(estimated_cost_usd=cost, model_calls=[])


# A list price is looked up when it is read, and is never held in the field. So a turn does not wait for the price
# table to load, and a checkpoint that is given the result keeps its key when prices change.
ADKRunResult.estimated_cost_usd = property(_estimated_cost, _set_estimated_cost)  # type: ignore[assignment]

_PART_FIELDS: Final = {name for own, field in types.Part.model_fields.items() for name in (own, field.alias)}


def final_output_preview(final_output: Any, *, max_chars: int = 500) -> str:
    """The text of a final output, without the model's thoughts, in at most `max_chars` characters."""
    if type(max_chars) is not int or max_chars < 1:
        raise KitaruUsageError(f"max_chars must be 1 or more; got {max_chars!r}.")
    text = text_of(final_output, " ")
    return text if len(text) <= max_chars else text[: max_chars - 1] + "…"


def text_of(value: Any, separator: str = "") -> str:
    """Of a `Content`, its parts or their dumps. Any other value is given as it prints."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | tuple):
        return separator.join(filter(None, (text_of(item, separator) for item in value)))
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    if fields.get("thought"):
        return ""
    for name in ("text", "parts", "content"):
        if fields.get(name) is not None:
            return text_of(fields[name], separator)
    is_wordless = isinstance(value, types.Part | types.Content) or (fields and fields.keys() <= _PART_FIELDS)
    return "" if is_wordless else str(value)
