"""Served turns: each `run_async` of a runner that has the `Durable` plugin is an execution of its app's flow."""
