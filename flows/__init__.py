"""The order of the tasks. Only `pipeline` imports Prefect.

It wraps the other modules in flows. With `--direct`, the commands call those as they are.
"""
