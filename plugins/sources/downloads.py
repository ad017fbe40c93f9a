"""HTTP downloads into the store: concurrent, resumable, and revalidated on every run."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import aiohttp
import msgspec
import tenacity

from headrace import progress
from headrace.errors import HeadraceError, JobError
from headrace.parallel.threads import run_coroutine
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, check_download_size
from headrace.store import Store
from headrace.store.downloads import use_download
from headrace.store.hashing import digest_file, digest_value, sha256_file
from headrace.store.paths import hold_lock, write_file
from headrace.strings.http import MAX_RETRY_AFTER, parse_retry_after, to_exact_url
from headrace.strings.urls import redact

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 8
_MAX_LOCKS = 16 * _MAX_CONNECTIONS  # each lock is an open file
_MAX_RESUMES = 20
_MAX_WAITS = 5
_TOKEN_HINT = (
    "For a private or gated dataset on the Hugging Face hub, set HF_TOKEN and write its path as "
    "hf://OWNER/NAME. For another server, check the credentials in the URL or in ~/.netrc."
)
_TRANSIENT_STATUSES = (408, 425, 429)
_NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError)
_PERMANENT_ERRORS = (aiohttp.InvalidURL, aiohttp.ClientSSLError, aiohttp.TooManyRedirects)


@dataclass(frozen=True)
class Request:
    """A file to download."""

    url: str
    sha256: str | None = None
    """The expected checksum. A cached copy that has it is used without asking the server."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """They go only to the URL's own origin, and not to another that it redirects to."""
    cache_key: str | None = None
    """Identifies the file across runs, if its URL changes between them. The default is the URL."""


class _RateLimitError(HeadraceError):
    """The server has sent `Retry-After`. The task is not retried, since that would ask again too soon."""

    retry = False

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds


class _Metadata(msgspec.Struct):
    """What the server said about the bytes on disk. Stored beside them as `copy.json`."""

    name: str
    etag: str | None
    modified: str | None
    size: int | None
    digest: str | None = None
    """The digest of the content, or None while the download is incomplete."""

    @property
    def range_validator(self) -> str | None:
        """The value for `If-Range`, which does not allow a weak ETag."""
        return self.etag if self.etag and not self.etag.startswith("W/") else self.modified


def fetch(requests: Sequence[Request], store: Store, settings: FileSettings) -> list[File]:
    """Download the files that are missing or have changed, and return all of them in the order requested."""
    downloads = [_Download(request, store, settings.max_download_bytes) for request in requests]

    async def run_batch(batch: Sequence[_Download]) -> list[File]:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=settings.timeout, sock_read=settings.timeout)
        connector = aiohttp.TCPConnector(limit=_MAX_CONNECTIONS)
        async with aiohttp.ClientSession(
            connector=connector,
            timeout=timeout,
            auto_decompress=False,
            trust_env=True,
            requote_redirect_url=False,
        ) as session:
            return await asyncio.gather(*(download.run(session) for download in batch))

    files: list[File] = []
    for start in range(0, len(downloads), _MAX_LOCKS):
        batch = downloads[start : start + _MAX_LOCKS]
        with ExitStack() as locks:
            for folder in sorted(download.folder for download in batch):
                locks.enter_context(hold_lock(folder / "lock"))
                use_download(folder)
            files += run_coroutine(run_batch(batch))
    return files


class _Download:
    """One file's download and its cache folder. The caller holds the folder's lock.

    Bytes are appended to `partial`, which is renamed to `whole-DIGEST` once it is complete.
    """

    def __init__(self, request: Request, store: Store, max_bytes: int) -> None:
        self.folder = store.local / "downloads" / digest_value(request.cache_key or request.url)
        self._request = request
        self._max_bytes = max_bytes
        try:
            self._url = to_exact_url(request.url)
        except ValueError:
            raise JobError(f"Cannot download {redact(request.url)}: it is not a valid URL.") from None
        self._redacted_url = redact(request.url)
        self._partial_path = self.folder / "partial"
        self._metadata_path = self.folder / "copy.json"

    async def run(self, session: aiohttp.ClientSession) -> File:
        """Return the up-to-date file, after verifying its checksum if the request has one."""
        cached = self._load_metadata()
        expected = (self._request.sha256 or "").lower()
        if cached and cached.digest and expected and sha256_file(self._complete_path(cached)) == expected:
            return File(cached.name, self._complete_path(cached))
        metadata = await self._transfer_with_waits(session)
        path = self._complete_path(metadata)
        if expected:
            actual = sha256_file(path)
            if actual != expected:
                self._metadata_path.unlink()
                raise JobError(f"{self._redacted_url} has the SHA-256 {actual}, not {self._request.sha256}.")
        return File(metadata.name, path)

    async def _transfer_with_waits(self, session: aiohttp.ClientSession) -> _Metadata:
        """Transfer the file, and wait as long as the server's `Retry-After` asks, within limits."""
        for _ in range(_MAX_WAITS):
            try:
                return await self._transfer_with_resumes(session)
            except _RateLimitError as error:
                if error.seconds > MAX_RETRY_AFTER:
                    raise
                log.info("%s", error)
                await asyncio.sleep(error.seconds)
        return await self._transfer_with_resumes(session)

    async def _transfer_with_resumes(self, session: aiohttp.ClientSession) -> _Metadata:
        """Transfer the file, and resume at once after a network error, as long as attempts make progress."""
        size_before = 0

        async def attempt() -> _Metadata:
            nonlocal size_before
            size_before = self._partial_size()
            return await self._transfer(session)

        def should_stop(state: tenacity.RetryCallState) -> bool:
            return self._partial_size() in (0, size_before) or state.attempt_number > _MAX_RESUMES

        def log_resume(state: tenacity.RetryCallState) -> None:
            cause = _describe_error(state.outcome.exception() if state.outcome else None)
            size = self._partial_size()
            log.info("%s broke off after %d bytes (%s). Continuing.", self._redacted_url, size, cause)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=should_stop,
            before_sleep=log_resume,
            reraise=True,
        )
        try:
            return await retrying(attempt)
        except _PERMANENT_ERRORS as error:
            raise JobError(f"Cannot download {self._redacted_url}: {type(error).__name__}.") from None
        except _NETWORK_ERRORS as error:
            raise HeadraceError(f"Cannot download {self._redacted_url}: {_describe_error(error)}.") from None

    async def _transfer(self, session: aiohttp.ClientSession) -> _Metadata:
        """Make one attempt: revalidate a complete copy, resume a partial one, or download from the start."""
        cached = self._load_metadata()
        offset = self._partial_size()
        headers = {"Accept-Encoding": "identity"}
        if cached and cached.digest and cached.etag:
            headers["If-None-Match"] = cached.etag
        elif cached and not cached.digest and cached.range_validator and offset:
            headers |= {"Range": f"bytes={offset}-", "If-Range": cached.range_validator}

        async with session.get(self._url, headers=headers, middlewares=[self._add_headers]) as response:
            if cached and cached.digest and response.status == 304:
                return cached
            starts_at_offset = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
            if "Range" in headers and response.status in (206, 416) and not starts_at_offset:
                self._metadata_path.unlink()  # so that the next request asks for the whole file
                response.close()
                return await self._transfer(session)
            self._check_status(response)
            metadata = cached if cached and response.status == 206 else self._parse_metadata(response)
            # An unchanged date, size and ETag show an unchanged file, so the body is not read.
            can_compare = cached and cached.digest and metadata.modified
            if cached and can_compare and msgspec.structs.replace(cached, digest=None) == metadata:
                return cached
            check_download_size(self._redacted_url, metadata.size or 0, self._max_bytes)
            if metadata is not cached:
                self._partial_path.unlink(missing_ok=True)
                write_file(self._metadata_path, msgspec.json.encode(metadata))
            with (
                self._partial_path.open("ab") as file,
                progress.open_bar(metadata.name, metadata.size, "B", done=file.tell()) as bar,
            ):
                async for chunk in response.content.iter_any():
                    check_download_size(self._redacted_url, file.tell() + len(chunk), self._max_bytes)
                    bar.update(file.write(chunk))
        if metadata.size is not None and self._partial_size() != metadata.size:
            raise aiohttp.ClientPayloadError
        metadata.digest = digest_file(self._partial_path)
        # The previous version stays, since another run may be reading it.
        for older in sorted(self.folder.glob("whole-*"), key=lambda path: path.stat().st_mtime_ns)[:-1]:
            older.unlink()
        self._partial_path.replace(self._complete_path(metadata))
        write_file(self._metadata_path, msgspec.json.encode(metadata))
        return metadata

    async def _add_headers(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Add the request's headers last. aiohttp refuses a token beside a netrc entry, which it replaces."""
        if request.url.origin() == self._url.origin():
            request.headers.update(self._request.headers)
        return await send(request)

    def _check_status(self, response: aiohttp.ClientResponse) -> None:
        """Raise `HeadraceError`, which retries the task, for a transient status, and else `JobError`."""
        if response.status in (200, 206):
            return
        message = (
            f"Cannot download {self._redacted_url}: the server answered {response.status} {response.reason}."
        )
        if response.status < 500 and response.status not in _TRANSIENT_STATUSES:
            raise JobError(f"{message} {_TOKEN_HINT}" if response.status in (401, 403) else message)
        seconds = parse_retry_after(response.headers.get("Retry-After", ""))
        if seconds is None:
            raise HeadraceError(message)
        raise _RateLimitError(f"{message} It asks to wait {seconds:,.0f} seconds.", seconds)

    def _parse_metadata(self, response: aiohttp.ClientResponse) -> _Metadata:
        """Read a response's headers. A file name that the URL lacks is appended, as it tells the format."""
        name = self._redacted_url
        filename = response.content_disposition and response.content_disposition.filename
        if filename and PurePosixPath(filename).name != PurePosixPath(unquote(urlsplit(name).path)).name:
            name = f"{name.rstrip('/')}/{PurePosixPath(filename).name}"
        etag = response.headers.get("ETag")
        return _Metadata(name, etag, _strong_last_modified(response.headers), response.content_length)

    def _load_metadata(self) -> _Metadata | None:
        """Return the stored metadata, or None if it or the complete file is missing or corrupt."""
        try:
            metadata = msgspec.json.decode(self._metadata_path.read_bytes(), type=_Metadata)
            if metadata.digest is None or metadata.digest == digest_file(self._complete_path(metadata)):
                return metadata
        except (FileNotFoundError, msgspec.DecodeError):
            pass
        return None

    def _partial_size(self) -> int:
        return self._partial_path.stat().st_size if self._partial_path.exists() else 0

    def _complete_path(self, metadata: _Metadata) -> Path:
        """Return the path of a complete download. It is named by content, so never changes under a reader."""
        return self.folder / f"whole-{metadata.digest}"


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, _NETWORK_ERRORS) and not isinstance(error, _PERMANENT_ERRORS)


def _describe_error(error: BaseException | None) -> str:
    """Name the cause of a network error. aiohttp's own messages can hold the whole URL, secrets included."""
    return getattr(error, "strerror", None) or type(error).__name__


def _strong_last_modified(headers: Mapping[str, str]) -> str | None:
    """Return `Last-Modified` if it is at least a second before the response's `Date`, and else None.

    The header counts whole seconds, so a file could change again within that second and keep its date.
    """
    try:
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    except (KeyError, ValueError, TypeError):
        return None
    return headers["Last-Modified"] if age.total_seconds() >= 1 else None
