"""Inside one attempt: at each call, restore its record, reuse another's, or run it and record the outcome."""
