"""All of this library's patching of ADK.

Each patch is a pass-through on a class. It is put there when a turn first needs it, and does nothing outside a flow
or a governed run.

| Method | Why |
|---|---|
| a model's `generate_content_async`, a tool's `run_async`, an executor's `execute_code` | to gate and record the call |
| a tool's `check_require_confirmation` | the gate must come before ADK's confirmation |
| `FunctionNode`'s body | to record it |
| `BaseNode.run` | a node's output may be a tool's result, which the gates must see before it is stored |
| `Context.run_node` | a call that runs nodes cannot be answered whole; a task is handed over here |
| `PluginManager.run_after_tool_callback` | to skip the callbacks that have run inside the tool's call |
| `State`'s `__getitem__`, `__setitem__` and `to_dict` | to tell which call read what, and to learn of secrets |
| `Runner.run_async` | `AgentTool` makes a runner of its own, perhaps with no plugins; a governed run begins here |
| | and a plain runner in a flow is warned of |
| | and a runner with the `Durable` plugin is served |
| `Runner`'s `__init__` and `rewind_async` | such a runner's flow is made, and its turns are cancelled |
| `A2aAgentExecutor`'s `execute`, `_prepare_session` and `cancel` | to learn a message's id, and why a run is stopped |
| a remote agent's body; the methods of a session, artifact, memory or credential service | a backtest intercepts them |
"""

from kitaru_adk.adk.patches.calls import cover_tool
from kitaru_adk.adk.patches.methods import covers
from kitaru_adk.adk.patches.runner import install, install_backtests, install_serving, watched
from kitaru_adk.adk.patches.serving import Served, ServingPlugin, adks_command_serving, serving_plugin

__all__ = [
    "Served",
    "ServingPlugin",
    "adks_command_serving",
    "cover_tool",
    "covers",
    "install",
    "install_backtests",
    "install_serving",
    "serving_plugin",
    "watched",
]
