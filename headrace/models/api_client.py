"""Sends requests to an OpenAI-compatible API, and tries again where that can help."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
import tenacity

from headrace.errors import HeadraceError, JobError
from headrace.strings.http import MAX_RETRY_AFTER, is_transient_status, parse_retry_after

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_DELAYS = (0.5, 2.0, 5.0, 15.0)
"""The seconds before each further attempt. A longer `Retry-After` takes their place."""

_MAX_RESPONSE_BYTES = 16 << 20
_MAX_STALLS = 2
_MAX_RATE_LIMITS = 20
# The keys that some APIs refuse, each with the key to send in its place, if any.
_OPTIONAL_KEYS = {"max_tokens": "max_completion_tokens", "temperature": None, "chat_template_kwargs": None}


class _TransientError(Exception):
    """A failure that another attempt may not have. Its message is a sentence about a URL, less the URL."""

    def __init__(self, message: str, max_attempts: int = len(RETRY_DELAYS) + 1) -> None:
        super().__init__(message)
        self.max_attempts = max_attempts


class ApiClient:
    """The connection to one API. Make requests inside `async with`. It follows no redirect."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        self._url = url
        self._key = key
        self._timeout = timeout
        self._refused_keys: set[str] = set()
        self._resume_at = 0.0
        """A `Retry-After` holds back all requests, and not only the one that got it."""
        self._is_retrying = True

    async def __aenter__(self) -> Self:
        # `trust_env` would find the proxy too, but also send ~/.netrc's password.
        address = urlsplit(self._url)
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(total=self._timeout),
            proxy=None if proxy_bypass(address.netloc) else getproxies().get(address.scheme),
            connector=aiohttp.TCPConnector(limit=0),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def stop_retrying(self) -> None:
        self._is_retrying = False

    async def request(self, path: str, body: dict[str, Any] | None, read: Callable[[bytes], T]) -> T:
        """POST `body`, or GET without one, and return what `read` makes of the response.

        `read` raises `ValueError` for nonsense. Raise `JobError` if the API refuses the request, and
        `HeadraceError` if all attempts fail.
        """

        def is_exhausted(state: tenacity.RetryCallState) -> bool:
            error: Any = state.outcome and state.outcome.exception()
            return not self._is_retrying or state.attempt_number >= error.max_attempts

        url = f"{self._url}/{path}"
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS)),
            stop=is_exhausted,
            reraise=True,
        )
        try:
            return await retrying(self._attempt, url, body, read)
        except _TransientError as error:
            raise HeadraceError(f"After {error.max_attempts} attempts, {url} {error}.") from None

    async def _attempt(self, url: str, body: dict[str, Any] | None, read: Callable[[bytes], T]) -> T:
        while (delay := self._resume_at - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        sent = body and self._adapt(body)
        response, data = await self._send(url, sent)
        if response.status == 200:
            try:
                return read(data)
            except (msgspec.DecodeError, RecursionError) as error:
                raise _TransientError(
                    f"answers {self._quote(data)}, unlike OpenAI's API: {error}", 2
                ) from None
            except ValueError as error:
                raise _TransientError(f"answers with {error}", 2) from None

        answer = f"answers {response.status} {response.reason}: {self._quote(data)}"
        if is_transient_status(response.status):
            seconds = parse_retry_after(response.headers.get("Retry-After", ""))
            if seconds is None:
                raise _TransientError(answer)
            if seconds > MAX_RETRY_AFTER:
                raise HeadraceError(
                    f"{url} asks to wait {seconds:,.0f} seconds, which is too long. It {answer}."
                )
            self._resume_at = max(self._resume_at, time.monotonic() + seconds)
            raise _TransientError(answer, _MAX_RATE_LIMITS)
        if response.status == 400 and (key := _find_refused_key(data)) in (sent or ()):
            if key not in self._refused_keys and not _OPTIONAL_KEYS[key]:
                log.warning("%s does not take `%s`, so it is asked without.", self._url, key)
            self._refused_keys.add(key)
            return await self._attempt(url, body, read)
        hints = {
            401: " Set OPENAI_API_KEY, or name another key with --api-key or the judge's `api_key`.",
            404: " Check the model's name, and that the address ends as the API's does, such as in /v1.",
        }
        raise JobError(f"{url} {answer}.{hints.get(response.status, '')}")

    async def _send(self, url: str, body: dict[str, Any] | None) -> tuple[aiohttp.ClientResponse, bytes]:
        data = bytearray()
        try:
            method = "POST" if body else "GET"
            async with self._session.request(method, url, json=body, allow_redirects=False) as response:
                async for block in response.content.iter_any():
                    data += block
                    if len(data) > _MAX_RESPONSE_BYTES:
                        raise JobError(f"{url} answers with more than {_MAX_RESPONSE_BYTES >> 20} MiB.")
        except TimeoutError:
            cause = f"gives no answer within {self._timeout:g} seconds. Raise the timeout if it is only slow"
            raise _TransientError(cause, _MAX_STALLS) from None
        except aiohttp.ClientError as error:
            raise _TransientError(f"cannot be reached: {str(error) or type(error).__name__}") from None
        return response, bytes(data)

    def _adapt(self, body: dict[str, Any]) -> dict[str, Any]:
        names = {key: _OPTIONAL_KEYS[key] if key in self._refused_keys else key for key in body}
        return {name: body[key] for key, name in names.items() if name}

    def _quote(self, data: bytes) -> str:
        """Return the start of a response for a message. Some servers repeat the key in an error."""
        text = data.decode(errors="replace")
        return repr(" ".join((text.replace(self._key, "(key)") if self._key else text).split())[:300])


def _find_refused_key(data: bytes) -> str:
    """Return the optional key that an error in OpenAI's format calls unsupported, or the empty string."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        error = msgspec.json.decode(data)["error"]
        if error["param"] in _OPTIONAL_KEYS and error["code"].startswith(("unsupported", "unknown")):
            return str(error["param"])
    return ""
