"""Content hashes. Digests name files in the store; changing the function invalidates every store."""

from pathlib import Path

import msgspec
from blake3 import blake3

DIGEST_SIZE = 16


def fingerprint(data: bytes | memoryview) -> bytes:
    return blake3(data).digest(DIGEST_SIZE)


def digest(data: bytes | memoryview) -> str:
    return fingerprint(data).hex()


def digest_value(*values: object) -> str:
    """Hashes JSON-like values, whatever the order of their keys."""
    return digest(msgspec.json.encode(values, order="sorted"))


def digest_file(path: Path) -> str:
    hasher = blake3()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest(DIGEST_SIZE)
