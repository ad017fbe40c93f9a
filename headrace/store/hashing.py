"""Content hashes: 128 bits of BLAKE3.

Digests name the store's objects and cache entries, so changing these functions invalidates every store.
"""

import hashlib
import time
from functools import lru_cache
from pathlib import Path

import msgspec
from blake3 import blake3

DIGEST_SIZE = 16
"""The size of a hash in bytes. As hexadecimal text it is twice as long."""
_SETTLE_SECONDS = 3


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
    """Return the digest of a file's content, without reading it all into memory.

    A night asks for a model's digests several times, so that of a file which has not changed is remembered.
    """
    status = path.stat()
    # File times are coarse, so a file that has just changed could change again without showing it.
    if time.time() - status.st_ctime < _SETTLE_SECONDS:
        return _read_digest(path)
    return _recall_digest(path, status.st_ino, status.st_size, status.st_ctime_ns)


def sha256_file(path: Path) -> str:
    """Return the SHA-256 of a file, in lower-case hex digits, to compare with a published checksum."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=256)
def _recall_digest(path: Path, *version: int) -> str:
    return _read_digest(path)


def _read_digest(path: Path) -> str:
    hasher = blake3()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest(DIGEST_SIZE)
