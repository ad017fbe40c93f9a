"""Content hashes: 128 bits of BLAKE3.

Digests name the store's objects and cache entries, so changing these functions invalidates every store.
"""

from pathlib import Path

import msgspec
from blake3 import blake3

DIGEST_SIZE = 16
"""The size of a hash in bytes. As hexadecimal text it is twice as long."""


def fingerprint(data: bytes | memoryview) -> bytes:
    """Return the hash of `data` as raw bytes."""
    return blake3(data).digest(DIGEST_SIZE)


def digest(data: bytes | memoryview) -> str:
    """Return the hash of `data` as hexadecimal text."""
    return fingerprint(data).hex()


def digest_value(*values: object) -> str:
    """Return the digest of values that can be encoded as JSON. The order of their keys does not matter."""
    return digest(msgspec.json.encode(values, order="sorted"))


def digest_file(path: Path) -> str:
    """Return the digest of a file's content, without reading it all into memory."""
    hasher = blake3()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest(DIGEST_SIZE)
