"""Resolution of a source's path to a MongoDB URI.

A URI can hold a password, so it is resolved only when it is needed, and is never stored or logged.
"""

import os

from headrace.errors import JobError
from headrace.strings.urls import scheme

SCHEMES = ("mongodb", "mongodb+srv", "mongodb+env", "mongodb+secret")


def resolve_uri(path: str) -> str:
    """Return the URI in the environment variable or Secret block that `path` names, or else `path` itself."""
    name = path.partition("://")[2]
    if scheme(path) == "mongodb+secret":
        return _load_secret(path, name)
    if scheme(path) != "mongodb+env":
        return path
    if not os.environ.get(name):
        raise JobError(f"{path}: the environment variable {name} is not set.")
    return os.environ[name]


def _load_secret(path: str, name: str) -> str:
    """Return the value of a Secret block on the configured Prefect server."""
    from prefect.blocks.system import Secret
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        raise JobError(f"{path}: a Secret block is on a Prefect server, so set PREFECT_API_URL.")
    try:
        return str(Secret.load(name, _sync=True).get())  # type: ignore[call-arg,union-attr]
    except ValueError:
        raise JobError(f"{path}: the Prefect server has no Secret block named '{name}'.") from None
