"""The cache of one model's replies or logprobs, in the store's `replies` folder."""

import time
import uuid
from contextlib import suppress
from typing import Generic, Self, TypeVar

import msgspec

from headrace.store.hashing import digest_value
from headrace.store.objects import Store
from headrace.store.paths import StorePath, sorted_glob, touch, write_file

T = TypeVar("T")

_FLUSH_SECONDS = 10
_MAX_FILES = 32


class _Chunk(msgspec.Struct, Generic[T]):
    """One file of the cache."""

    format: int
    replies: dict[str, T]


def touch_replies(store: Store, model: object) -> StorePath:
    """Return the folder of a model's replies, and mark it as in use, so that `gc` does not free it."""
    folder = store.root / "replies" / digest_value(model)[:16]
    touch(folder)
    return folder


class ReplyCache(Generic[T]):
    """Replies by the digest of their request. `model` must hold all else that decides them.

    Use it in a `with` block, at whose end the new replies are saved, even after an error. Each save writes a
    file of its own, so that ranks and commands can share the cache without a lock.
    """

    def __init__(self, store: Store, model: object, reply_type: type[T]) -> None:
        self._folder = touch_replies(store, model)
        self._reply_type = reply_type
        self._replies: dict[str, T] = {}
        self._unsaved: dict[str, T] = {}
        self._saved_at = time.monotonic()
        files = sorted_glob(self._folder, "*.json")
        for replies in store.map(self._read, files):
            self._replies |= replies
        if len(files) > _MAX_FILES:
            self._write(self._replies)
            for file in files:
                file.unlink(missing_ok=True)

    def __contains__(self, key: str) -> bool:
        return key in self._replies

    def __getitem__(self, key: str) -> T:
        return self._replies[key]

    def __setitem__(self, key: str, reply: T) -> None:
        self._replies[key] = self._unsaved[key] = reply
        if time.monotonic() - self._saved_at > _FLUSH_SECONDS:
            self._flush()

    def update(self, replies: dict[str, T]) -> None:
        """Take over replies that another process saves."""
        self._replies |= replies

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._unsaved:
            self._write(self._unsaved)
        self._unsaved, self._saved_at = {}, time.monotonic()

    def _write(self, replies: dict[str, T]) -> None:
        """Write a file. Its name begins with the time, so that a newer reply replaces an older one."""
        name = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.json"
        write_file(self._folder / name, msgspec.json.encode(_Chunk(1, replies)))

    def _read(self, file: StorePath) -> dict[str, T]:
        """Return a file's replies. One that is gone, damaged or of another format has none."""
        with suppress(FileNotFoundError, ValueError):
            chunk: _Chunk[T] = msgspec.json.decode(file.read_bytes(), type=_Chunk[self._reply_type])  # type: ignore[name-defined]
            if chunk.format == 1:
                return chunk.replies
        return {}
