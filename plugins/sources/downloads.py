"""Downloads into the store: concurrent, resumable, and revalidated on every run."""

import asyncio
import hashlib
import logging
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import aiohttp
import msgspec

from headrace import progress
from headrace.errors import HeadraceError, JobError
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, check_download
from headrace.store import Store
from headrace.store.hashing import digest_file, digest_value
from headrace.store.paths import hold_lock, touch, write_file
from headrace.strings.urls import redact

T = TypeVar("T")

log = logging.getLogger(__name__)

_CONNECTIONS = 8
_RESUMPTIONS = 20
_PASSING_STATUSES = (408, 425, 429)


@dataclass(frozen=True)
class Request:
    url: str
    sha256: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    key: str | None = None
    """Names the file across runs where its URL changes."""


class _Copy(msgspec.Struct):
    """What the server said of the bytes on disk."""

    name: str
    etag: str | None
    modified: str | None
    size: int | None
    digest: str | None = None
    """Set once all bytes have arrived."""

    @property
    def validator(self) -> str | None:
        return self.etag if self.etag and not self.etag.startswith("W/") else self.modified


def fetch(requests: Sequence[Request], store: Store, settings: FileSettings) -> list[File]:
    downloads = [_Download(request, store, settings.max_download_bytes) for request in requests]
    timeout = settings.timeout

    async def all_of(batch: Sequence[_Download]) -> list[File]:
        limits = aiohttp.ClientTimeout(total=None, sock_connect=timeout, sock_read=timeout)
        connector = aiohttp.TCPConnector(limit=_CONNECTIONS)
        async with aiohttp.ClientSession(
            connector=connector, timeout=limits, auto_decompress=False, trust_env=True
        ) as session:
            return await asyncio.gather(*(download.run(session) for download in batch))

    files: list[File] = []
    for start in range(0, len(downloads), 16 * _CONNECTIONS):  # each lock is an open file
        batch = downloads[start : start + 16 * _CONNECTIONS]
        with ExitStack() as locks:
            for folder in sorted(download.folder for download in batch):
                locks.enter_context(hold_lock(folder / "lock"))
                touch(folder)
            files += run_to_end(all_of(batch))
    return files


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)


class _Download:
    def __init__(self, request: Request, store: Store, limit: int) -> None:
        self._request, self._limit = request, limit
        self._shown = redact(request.url)
        self.folder = store.local / "downloads" / digest_value(request.key or request.url)
        self._data, self._record = self.folder / "partial", self.folder / "copy.json"

    async def run(self, session: aiohttp.ClientSession) -> File:
        copy = self._copy()
        expected = (self._request.sha256 or "").lower()
        if not (copy and copy.digest and expected and sha256(self._whole(copy)) == expected):
            copy = await self._resuming(session)
            if expected and (found := sha256(self._whole(copy))) != expected:
                self._record.unlink()
                raise JobError(f"{self._shown} has the SHA-256 {found}, not {self._request.sha256}.")
        return File(copy.name, self._whole(copy))

    async def _resuming(self, session: aiohttp.ClientSession) -> _Copy:
        attempts = 0
        while True:
            before = self._size()
            try:
                return await self._transfer(session)
            except (aiohttp.InvalidURL, aiohttp.ClientSSLError, aiohttp.TooManyRedirects) as error:
                raise JobError(f"Cannot download {self._shown}: {type(error).__name__}.") from None
            except (aiohttp.ClientError, TimeoutError) as error:
                # aiohttp's messages can hold the whole URL, secrets included.
                cause = getattr(error, "strerror", None) or type(error).__name__
                attempts += 1
                if self._size() in (0, before) or attempts > _RESUMPTIONS:
                    raise HeadraceError(f"Cannot download {self._shown}: {cause}.") from None
                log.info("%s broke off after %d bytes (%s). Continuing.", self._shown, self._size(), cause)

    async def _transfer(self, session: aiohttp.ClientSession) -> _Copy:
        old, have = self._copy(), self._size()
        headers = {**self._request.headers, "Accept-Encoding": "identity"}
        if old and old.digest and old.etag:
            headers["If-None-Match"] = old.etag
        elif old and not old.digest and old.validator and have:
            headers |= {"Range": f"bytes={have}-", "If-Range": old.validator}

        async with session.get(self._request.url, headers=headers) as response:
            if old and old.digest and response.status == 304:
                return old
            continues = response.headers.get("Content-Range", "").startswith(f"bytes {have}-")
            if "Range" in headers and response.status in (206, 416) and not continues:
                self._record.unlink()
                response.close()
                return await self._transfer(session)
            self._check(response)
            copy = old if old and response.status == 206 else self._described(response)
            if old and old.digest and copy.modified and msgspec.structs.replace(old, digest=None) == copy:
                return old
            check_download(self._shown, copy.size or 0, self._limit)
            if copy is not old:
                self._data.unlink(missing_ok=True)
                write_file(self._record, msgspec.json.encode(copy))
            with (
                self._data.open("ab") as file,
                progress.bar(copy.name, copy.size, "B", done=file.tell()) as bar,
            ):
                async for block in response.content.iter_any():
                    check_download(self._shown, file.tell() + len(block), self._limit)
                    bar.update(file.write(block))
        if copy.size is not None and self._size() != copy.size:
            raise aiohttp.ClientPayloadError
        copy.digest = digest_file(self._data)
        # The version before this one stays, since another run may be reading it.
        for older in sorted(self.folder.glob("whole-*"), key=lambda path: path.stat().st_mtime_ns)[:-1]:
            older.unlink()
        self._data.replace(self._whole(copy))
        write_file(self._record, msgspec.json.encode(copy))
        return copy

    def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status not in (200, 206):
            passing = response.status >= 500 or response.status in _PASSING_STATUSES
            raise (HeadraceError if passing else JobError)(
                f"Cannot download {self._shown}: the server answered {response.status} {response.reason}."
            )

    def _described(self, response: aiohttp.ClientResponse) -> _Copy:
        name = self._shown
        offered = response.content_disposition and response.content_disposition.filename
        if offered and PurePosixPath(offered).name != PurePosixPath(unquote(urlsplit(name).path)).name:
            name = f"{name.rstrip('/')}/{PurePosixPath(offered).name}"
        etag = response.headers.get("ETag")
        return _Copy(name, etag, _settled_date(response.headers), response.content_length)

    def _copy(self) -> _Copy | None:
        try:
            copy = msgspec.json.decode(self._record.read_bytes(), type=_Copy)
            return copy if copy.digest is None or copy.digest == digest_file(self._whole(copy)) else None
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _size(self) -> int:
        return self._data.stat().st_size if self._data.exists() else 0

    def _whole(self, copy: _Copy) -> Path:
        """A finished download is named by its content, so it never changes under a reader."""
        return self.folder / f"whole-{copy.digest}"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _settled_date(headers: Mapping[str, str]) -> str | None:
    """Last-Modified counts seconds, so it cannot vouch for a file that was fetched within that second."""
    try:
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    except (KeyError, ValueError, TypeError):
        return None
    return headers["Last-Modified"] if age.total_seconds() >= 1 else None
