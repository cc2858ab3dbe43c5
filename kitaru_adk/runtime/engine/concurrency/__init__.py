"""How a flow's threads, child processes and timeouts come to be known to its attempt."""
