"""ADK's own server, with durable turns."""
