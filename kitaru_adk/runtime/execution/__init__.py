"""An execution from outside: starting it, driving its attempts, answering it and looking at it."""
