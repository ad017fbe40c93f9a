"""The order of the tasks. `prepare`, `train`, `evaluate` and `run` hold it, and do not import Prefect.

`pipeline` wraps each of them in a Prefect flow. With `--direct`, the commands call them as they are.
"""
