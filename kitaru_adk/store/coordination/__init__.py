"""The rows by which processes take turns: workers, duties, schedules, rate limits and sessions' queues."""
