"""Explicit wrappers, for recording one model or one tool in a flow, under any runner."""

import inspect
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.registry import LLMRegistry
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from pydantic import Field

from kitaru_adk.adk import internals, patches
from kitaru_adk.adk.calls import after_tool
from kitaru_adk.adk.calls.model import generate_responses
from kitaru_adk.adk.calls.tool import run_tool
from kitaru_adk.adk.calls.unrecorded_model import Responses
from kitaru_adk.adk.patches import covers
from kitaru_adk.adk.policy import ADKCallCheckpointPolicy, checked_policy
from kitaru_adk.adk.turn_context import Wrapping
from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.settings import checked_name


class KitaruADKModel(internals.ModelForwarding, BaseLlm):
    """A model whose calls are checkpoints inside a flow. `model` is a `BaseLlm` or a model's name."""

    wrapped: Any = Field(default=None, exclude=True, repr=False)
    wrapping: Any = Field(default=None, exclude=True, repr=False)

    def __init__(
        self, model: Any, *, name: str | None = None, call_policy: ADKCallCheckpointPolicy | None = None
    ) -> None:
        wrapped = LLMRegistry.new_llm(model) if isinstance(model, str) else model
        if isinstance(wrapped, type) or not hasattr(wrapped, "generate_content_async"):
            raise KitaruUsageError(f"KitaruADKModel takes a BaseLlm or a model's name; got {model!r}.")
        own_name = getattr(wrapped, "model", None) or name or type(wrapped).__name__
        label = checked_name(own_name if name is None else name, "A model's name")
        fields = {"wrapped": wrapped, "wrapping": Wrapping(label, checked_policy(call_policy, "call_policy"))}
        BaseLlm.__init__(self, model=own_name, **fields)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # ADK decides by isinstance() whether a provider gets its call ids back.
        wrapped = vars(self).get("wrapped")
        return wrapped.__class__ if isinstance(wrapped, BaseLlm) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self).get("wrapped"), name)

    @property
    def capabilities(self) -> Any:
        """What the wrapped model can do."""
        return getattr(self.wrapped, "capabilities", None) or BaseLlm.capabilities.__get__(self)

    def supported_models(self: "KitaruADKModel | None" = None) -> list[str]:  # type: ignore[override]
        """The wrapped model's. ADK's registry asks the class, which wraps none."""
        return [] if self is None else list(getattr(self.wrapped, "supported_models", list)())

    def connect(self, llm_request: LlmRequest) -> Any:
        """Open the wrapped model's live connection, which is not recorded."""
        return self.wrapped.connect(llm_request)

    @covers
    def generate_content_async(self, llm_request: LlmRequest, stream: bool = False) -> Responses:
        """Call the wrapped model, or give the recorded response if this call has one."""

        def send() -> Any:
            return self.wrapped.generate_content_async(llm_request, stream=stream)

        return generate_responses(self.wrapped, llm_request, stream, send, self.wrapping)


class KitaruADKTool(internals.ToolForwarding, BaseTool):  # type: ignore[override]
    """A tool whose calls are checkpoints inside a flow. `tool` is a `BaseTool` or a function."""

    def __init__(
        self, tool: Any, *, name: str | None = None, call_policy: ADKCallCheckpointPolicy | None = None
    ) -> None:
        if isinstance(tool, BaseAgent):
            raise KitaruUsageError(f"KitaruADKTool was given the agent {tool.name!r}. Give it AgentTool(agent).")
        if not hasattr(tool, "run_async") and not callable(tool):
            raise KitaruUsageError(
                f"KitaruADKTool takes a BaseTool or a function; got {tool!r}. Leave toolsets to auto_wrap."
            )
        self.wrapped = wrapped = tool if hasattr(tool, "run_async") else FunctionTool(tool)
        own_name = getattr(wrapped, "name", type(wrapped).__name__)
        self.name = checked_name(own_name if name is None else name, "A tool's name")
        self.description = getattr(wrapped, "description", "")
        for mirrored in ("title", "is_long_running", "custom_metadata", "behavior", "response_scheduling"):
            if hasattr(wrapped, mirrored):
                setattr(self, mirrored, getattr(wrapped, mirrored))
        self._wrapping = Wrapping(self.name, checked_policy(call_policy, "call_policy"))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # ADK treats the results of some tools, such as AgentTool's, by isinstance().
        return self.wrapped.__class__ if isinstance(self.wrapped, BaseTool) else type(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (type(self),), vars(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self).get("wrapped"), name)

    async def check_require_confirmation(self, args: dict[str, Any], tool_context: Any) -> bool:
        """Whether the wrapped tool needs a person to confirm a call with these arguments."""
        check = getattr(self.wrapped, "check_require_confirmation", None)
        return bool(check and await check(args, tool_context))

    async def process_llm_request(self, *, tool_context: Any, llm_request: LlmRequest) -> None:
        """Declare the wrapped tool in a model request, so that the model's calls come to this wrapper."""
        process = getattr(self.wrapped, "process_llm_request", None)
        if process is None or getattr(process, "__func__", None) is BaseTool.process_llm_request:
            llm_request.append_tools([self])
            return
        if inspect.isawaitable(processing := process(tool_context=tool_context, llm_request=llm_request)):
            await processing
        # The wrapped tool has registered itself, under its own name.
        for own_name in [name for name, tool in llm_request.tools_dict.items() if tool is self.wrapped]:
            del llm_request.tools_dict[own_name]
            llm_request.tools_dict[self.name] = self
            for group in llm_request.config.tools or () if own_name != self.name else ():
                declared = getattr(group, "function_declarations", None) or []
                declared[:] = [d.model_copy(update={"name": self.name}) if d.name == own_name else d for d in declared]

    @covers
    async def run_async(self, *, args: dict[str, Any], tool_context: Any) -> Any:
        """Run the wrapped tool, or give the recorded result if this call has one."""

        async def invoke(final_args: dict[str, Any]) -> Any:
            result = self.wrapped.run_async(args=final_args, tool_context=tool_context)
            return await result if inspect.isawaitable(result) else result

        patches.install()
        after_tool.expect(self, args, tool_context)
        return await run_tool(self.wrapped, args, tool_context, invoke, self._wrapping)
