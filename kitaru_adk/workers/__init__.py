"""Processes that run the executions that others submit."""
