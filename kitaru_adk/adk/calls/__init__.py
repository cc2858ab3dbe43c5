"""Model calls, tool calls, function nodes and code executors as recorded calls."""
