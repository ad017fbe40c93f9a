"""Resolution of a source's path to a MongoDB URI.

A URI can hold a password, so it is resolved only when it is needed, and is never stored or logged.
"""

from headrace.settings.secrets import read_secret
from headrace.strings.urls import scheme

SCHEMES = ("mongodb", "mongodb+srv", "mongodb+env", "mongodb+secret")


def resolve_uri(path: str) -> str:
    """Return the URI in the environment variable or Secret block that `path` names, or else `path` itself."""
    return read_secret(path.partition("+")[2], path) if scheme(path) in SCHEMES[2:] else path
