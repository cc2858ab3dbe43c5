"""Deleting executions, freeing the values that nothing uses, and checking a store. All work beside running flows."""
