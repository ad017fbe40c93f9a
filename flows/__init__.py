"""The order of the tasks. `prepare`, `train`, `evaluate`, `sweep` and `run` hold it, without Prefect.

`pipeline` wraps each of them in a Prefect flow. With `--direct`, the commands call them as they are.
"""
