"""Reaching Temporal: the connection, the names of queues and workflows, and the signal that wakes an execution."""
