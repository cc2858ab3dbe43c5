"""The place of a gate in a call. What a gate decides is up to `kitaru_adk.governance`."""
