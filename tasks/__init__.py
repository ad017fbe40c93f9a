"""The retryable tasks, one in each file. `headrace.flows` calls them in order.

Each takes the workspace first. Those that work on one source take and return a reference to its stored parts.
The work that a task hands to pool workers or ranks is in `headrace.steps`.
"""
