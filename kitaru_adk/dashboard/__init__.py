"""Server-rendered pages over a store. Nothing here imports or runs a user's code."""
