"""Secrets, which a job only refers to: as `env://NAME` in the environment, or `secret://NAME` in Prefect.

Such a secret is read only when it is needed, and is never stored or logged. `headrace.job.interpolation`
reads those that a job names as `${env:NAME}` or `${secret:NAME}`.
"""

import os
import re

from headrace.errors import HeadraceError, JobError
from headrace.strings.references import find_reference
from headrace.strings.urls import scheme


def check_reference(reference: str) -> str:
    """Return a reference to a secret. Raise `ValueError` for any other text, without repeating it."""
    if match := find_reference(reference):
        return f"{match['kind']}://{match['name']}"
    if not re.fullmatch(r"(env|secret)://[\w-]+", reference):
        raise ValueError(
            "expected env://VARIABLE or secret://BLOCK, or in a job ${env:VARIABLE} or ${secret:BLOCK}. "
            "The key itself would be stored and shown."
        )
    return reference


def read_secret(reference: str, label: str) -> str:
    """Return the value of an environment variable or a Secret block. `label` begins any error message."""
    name = reference.partition("://")[2]
    if scheme(reference) == "secret":
        return _load_block(name, label)
    if not os.environ.get(name):
        raise JobError(f"{label}: the environment variable {name} is not set.")
    return os.environ[name]


def _load_block(name: str, label: str) -> str:
    """Return the value of a Secret block on the configured Prefect server."""
    import httpx
    from prefect.blocks.system import Secret
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        raise JobError(f"{label}: a Secret block is on a Prefect server, so set PREFECT_API_URL.")
    try:
        return str(Secret.load(name, _sync=True).get())  # type: ignore[call-arg,union-attr]
    except ValueError:
        raise JobError(f"{label}: the Prefect server has no Secret block named '{name}'.") from None
    except httpx.HTTPError as error:
        raise HeadraceError(f"{label}: the Prefect server did not give the Secret block: {error!r}") from None
