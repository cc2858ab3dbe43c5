"""When a call's next try may start: retries, their delays, and rate limits."""
