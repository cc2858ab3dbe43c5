"""What an agent asks of a person: confirmations, credentials and input."""
