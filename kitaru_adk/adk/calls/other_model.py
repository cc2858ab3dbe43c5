"""A model request in a backtest: it makes no context cache, and goes to the backtest's `model` if it has one."""

import functools
from typing import Any

from google.adk.agents.llm_agent import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.registry import LLMRegistry

from kitaru_adk.runtime import CheckpointConfig, Scope, current_scope

model_named = functools.cache(LLMRegistry.new_llm)
"""One object for each name, and so one client."""


def in_place_of(model: BaseLlm, request: LlmRequest, *, is_agents: bool) -> BaseLlm | None:
    """Prepare the request, and give the model that is to answer it if that is another object."""
    scope = current_scope()
    if scope is None or (trial := scope.host.trial) is None or (scope.record and scope.record.kind == "model"):
        return None  # the last is a model's super(), delegate or fallback
    request.cache_config = None
    request.cache_metadata = None
    if model is not trial.model:
        trial.models.setdefault(getattr(model, "model", ""), model)
    if trial.model is None or not is_agents:
        return None
    other = trial.model
    if isinstance(other, str):
        if other == model.model:
            return None
        if isinstance(model, LLMRegistry.resolve(other)):  # it keeps its client, its endpoint and its retries
            other = trial.models.setdefault(f"{other} for {model.model}", model.model_copy(update={"model": other}))
        else:
            other = model_named(other)
    assert isinstance(other, BaseLlm)
    request.model = other.model
    return None if other is model else other


def under_known_limit(scope: Scope, model_name: str, config: CheckpointConfig) -> CheckpointConfig:
    """The config of a model call. A control's or a judge's has no runner, and takes the limit of the flow's calls."""
    if (trial := scope.host.trial) is None:
        return config
    if limit := config.get("rate_limit"):
        trial.rate_limits[model_name] = limit
    elif scope.source_history is None and model_name in trial.rate_limits:
        return {**config, "rate_limit": trial.rate_limits[model_name]}
    return config


def as_input(scope: Scope, tree: list[Any]) -> dict[str, str]:
    """What the key of a turn that is recorded whole must also cover."""
    chosen = scope.host.trial.model if scope.host.trial else None
    name = getattr(chosen, "model", chosen)
    own = {getattr(agent.model, "model", agent.model) for agent in tree if isinstance(agent, LlmAgent)}
    return {"other model": name} if isinstance(name, str) and own - {name} else {}
