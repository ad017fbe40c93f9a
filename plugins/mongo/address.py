"""Finds the URI that a source's path stands for. It is read at the last moment, and never shown."""

import os

from headrace.errors import JobError
from headrace.strings.urls import scheme

SCHEMES = ("mongodb", "mongodb+srv", "mongodb+env", "mongodb+secret")


def uri_of(path: str) -> str:
    name = path.partition("://")[2]
    if scheme(path) == "mongodb+secret":
        return _secret(path, name)
    if scheme(path) != "mongodb+env":
        return path
    if not os.environ.get(name):
        raise JobError(f"{path}: the environment variable {name} is not set.")
    return os.environ[name]


def _secret(path: str, name: str) -> str:
    from prefect.blocks.system import Secret
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        raise JobError(f"{path}: a Secret block is on a Prefect server, so set PREFECT_API_URL.")
    try:
        return str(Secret.load(name, _sync=True).get())  # type: ignore[call-arg,union-attr]
    except ValueError:
        raise JobError(f"{path}: the Prefect server has no Secret block named '{name}'.") from None
