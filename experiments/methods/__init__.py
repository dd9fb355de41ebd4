"""The methods that `eval` compares. docs/experiments.md lists their options.

Methods that only choose a pool are declared in `replay_methods`, and run together as the arms of one
`replays.Replays`. The others subclass `method.Method`. A class that sets `name` is discovered automatically.
"""

__all__ = ["amem", "dac", "method", "outcome", "replay_methods", "replays", "reranker", "stored_options"]
