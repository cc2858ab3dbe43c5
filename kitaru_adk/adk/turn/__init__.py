"""One turn of a runner as a checkpoint: running it, publishing it to the session, and reporting it."""
