"""The gate's rows: approvals, evidence, and what it owes to other services."""
