"""A turn's session: the snapshot that it starts from, the events that it records, and the real services."""
