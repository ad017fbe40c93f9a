"""The retryable tasks, one in each file. `headrace.flows` calls them in order.

A task takes the workspace and references to stored data, and returns a reference. The work that it hands to
pool workers or ranks is in `headrace.steps`.
"""
