"""Flows, checkpoints and waits. This package knows nothing of ADK.

`flow` starts an execution and `driver` makes attempts at it. Inside an attempt, every recorded call, whatever its
kind, is a `call.Call` that `engine.perform` either answers from a record or runs and records.
"""
