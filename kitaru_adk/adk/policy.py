"""Which model calls and tool calls are recorded, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from kitaru_adk.errors import KitaruUsageError
from kitaru_adk.runtime import CheckpointConfig, checked_config
from kitaru_adk.settings import checked_names

Choice: TypeAlias = CheckpointConfig | Literal[False] | None
"""A config; False for "do not record"; None for "not chosen here"."""


@dataclass(frozen=True, kw_only=True)
class ADKCallCheckpointPolicy:
    """The checkpoint options of a runner's model calls and tool calls, such as retries and timeouts.

    Pass it to `KitaruADKRunner` as `call_checkpoint_policy`. Each config is a `CheckpointConfig`, such as `{"retries":
    3}`.
    """

    model_checkpoint_config: Choice = None
    tool_checkpoint_config: Choice = None
    tool_checkpoint_config_by_name: Mapping[str, Choice] = field(default_factory=dict)
    """For these tools, laid over `tool_checkpoint_config`."""
    ignore_state_keys: Sequence[str] = ()
    """State that is no part of any call's starting state."""
    persist_run_artifacts: bool = True
    """False keeps only hashes of the calls' inputs."""

    def __post_init__(self) -> None:
        by_name = self.tool_checkpoint_config_by_name
        if not isinstance(by_name, Mapping) or not all(isinstance(name, str) for name in by_name):
            raise KitaruUsageError(f"tool_checkpoint_config_by_name must map tool names to configs; got {by_name!r}.")
        if not isinstance(self.persist_run_artifacts, bool):
            raise KitaruUsageError(f"persist_run_artifacts must be True or False; got {self.persist_run_artifacts!r}.")
        choices = {f"tool_checkpoint_config_by_name[{name!r}]": choice for name, choice in by_name.items()}
        choices["model_checkpoint_config"] = self.model_checkpoint_config
        choices["tool_checkpoint_config"] = self.tool_checkpoint_config
        for owner, choice in choices.items():
            if choice is not None and choice is not False:
                checked_config(choice, owner)
        object.__setattr__(self, "ignore_state_keys", list(checked_names(self.ignore_state_keys, "ignore_state_keys")))


def has_rate_limit(policy: ADKCallCheckpointPolicy) -> bool:
    """Whether it puts any call under a rate limit."""
    general = policy.model_checkpoint_config, policy.tool_checkpoint_config
    return any(
        config and config.get("rate_limit") for config in (*general, *policy.tool_checkpoint_config_by_name.values())
    )


def checked_policy(policy: Any, argument: str) -> ADKCallCheckpointPolicy | None:
    if not isinstance(policy, ADKCallCheckpointPolicy | None):
        raise KitaruUsageError(f"{argument} must be an ADKCallCheckpointPolicy; got {policy!r}.")
    return policy


class Rules:
    """The policies that bear on one call, weakest first."""

    def __init__(self, policies: tuple[ADKCallCheckpointPolicy, ...], defaults: CheckpointConfig) -> None:
        self.policies = policies
        self.defaults = defaults
        self.ignored_keys = frozenset(key for policy in policies for key in policy.ignore_state_keys)
        self.keeps_inputs = all(policy.persist_run_artifacts for policy in policies)

    def for_model(self) -> CheckpointConfig | None:
        if not self.policies:
            return self.defaults.copy()
        return self._laid_over([policy.model_checkpoint_config for policy in self.policies])

    def for_tool(self, name: str) -> CheckpointConfig | None:
        if not self.policies:
            return self.defaults.copy()
        general = [policy.tool_checkpoint_config for policy in self.policies]
        return self._laid_over(general + [policy.tool_checkpoint_config_by_name.get(name) for policy in self.policies])

    def _laid_over(self, choices: list[Choice]) -> CheckpointConfig | None:
        """None if the call is not to be recorded."""
        config, is_recorded = self.defaults.copy(), True
        for choice in choices:
            if choice is not None:
                is_recorded = choice is not False
                config.update(choice or {})
        return config if is_recorded else None
