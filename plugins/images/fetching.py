"""Downloads the images that records name by URL.

Records are untrusted, so only public addresses and trusted hosts are contacted. This guards against
server-side request forgery.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Collection, Iterable

import aiohttp
import tenacity
from aiohttp.abc import ResolveResult
from yarl import URL

from headrace.parallel.threads import run_coroutine
from headrace.plugin import Invalid
from headrace.strings.http import MAX_RETRY_AFTER, is_transient_status, parse_retry_after, to_exact_url
from headrace.strings.urls import redact

TIMEOUT_SECONDS = 15.0
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)
"""The seconds to wait before each retry."""

_MAX_CONCURRENT_REQUESTS = 16
_MAX_REDIRECTS = 5


def fetch_images(
    urls: Iterable[str],
    hosts: Collection[str],
    max_bytes: int,
    on_result: Callable[[str, bytes | Invalid], None],
) -> None:
    """Download the URLs concurrently, and call `on_result` with each one's bytes or its error.

    `hosts` are trusted even if their addresses are not public. `on_result` runs on a thread as each download
    ends, so few images are in memory at once. A download stops once it has more than `max_bytes`, and the
    caller must reject it by its length.
    """
    trusted_hosts = {host.lower() for host in hosts}
    pending_urls = iter(urls)

    async def fetch_pending(session: aiohttp.ClientSession) -> None:
        for url in pending_urls:
            result: bytes | Invalid
            try:
                result = await _get_with_retries(session, url, trusted_hosts, max_bytes)
            except Invalid as error:
                result = Invalid(error.reason, f"{redact(url)[:200]}: {error.detail}")
            await asyncio.to_thread(on_result, url, result)

    async def fetch_all() -> None:
        # No proxy is taken from the environment, since a proxy would resolve names without the address check.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_PublicResolver(trusted_hosts)),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session:
            await asyncio.gather(*(fetch_pending(session) for _ in range(_MAX_CONCURRENT_REQUESTS)))

    run_coroutine(fetch_all())


class _PublicResolver(aiohttp.ThreadedResolver):
    """A DNS resolver that refuses addresses that are not public, except for trusted hosts.

    The connection uses the very addresses that were checked, so DNS rebinding cannot get around it.
    """

    def __init__(self, trusted_hosts: set[str]) -> None:
        super().__init__()
        self._trusted_hosts = trusted_hosts

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        addresses = await super().resolve(host, port, family)
        if host.lower() not in self._trusted_hosts:
            for address in addresses:
                check_public(address["host"])
        return addresses


def check_public(address: str) -> None:
    """Raise `Invalid` unless an IP address is public. An IPv4 address wrapped in IPv6 is checked as IPv4."""
    try:
        ip = ipaddress.ip_address(address)
        ip = getattr(ip, "ipv4_mapped", None) or getattr(ip, "sixtofour", None) or ip
        is_public = ip.is_global and not (ip.is_multicast or ip.is_reserved)
    except ValueError:  # such as 127.1, which the system would still connect to
        is_public = False
    if not is_public:
        raise Invalid("image host refused", f"{address} is not public; `image_hosts` lists hosts to trust")


class _TransientError(Exception):
    """An HTTP status that a retry may fix: 408, 429 or 5xx. The second argument is its `Retry-After`."""


_RETRYABLE_ERRORS = (_TransientError, aiohttp.ClientError, TimeoutError)


async def _get_with_retries(
    session: aiohttp.ClientSession, url: str, trusted_hosts: set[str], max_bytes: int
) -> bytes:
    """Fetch one URL, with a retry after each of `RETRY_DELAYS` for transient errors, or raise `Invalid`."""

    async def attempt() -> bytes:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await _get(session, to_exact_url(url), trusted_hosts, max_bytes)
        except ValueError:  # caught before the retry, since aiohttp's InvalidURL is a ClientError too
            raise Invalid("image cannot be fetched", "it is not a valid URL") from None

    max_attempts = len(RETRY_DELAYS) + 1
    backoff = tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_DELAYS))
    # Concurrent requests cannot share this object, as it keeps its state by thread and not by task.
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(_RETRYABLE_ERRORS),
        wait=lambda state: max(backoff(state), _find_requested_wait(state)),
        stop=lambda state: (
            state.attempt_number >= max_attempts or _find_requested_wait(state) > MAX_RETRY_AFTER
        ),
        reraise=True,
    )
    try:
        return await retrying(attempt)
    except _RETRYABLE_ERRORS as error:
        # aiohttp's messages can hold the whole URL, secrets included.
        cause = error.args[0] if isinstance(error, _TransientError) else type(error).__name__
        raise Invalid(
            "image cannot be fetched", f"{cause}, {retrying.statistics['attempt_number']} times"
        ) from None


def _find_requested_wait(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return float(error.args[1]) if isinstance(error, _TransientError) else 0


async def _get(session: aiohttp.ClientSession, url: URL, trusted_hosts: set[str], max_bytes: int) -> bytes:
    """Make one attempt. Redirects are followed here, so that the host of each one is checked."""
    for _ in range(_MAX_REDIRECTS + 1):
        host = url.raw_host or ""
        if url.scheme not in ("http", "https") or not host:
            raise ValueError
        if host not in trusted_hosts and (":" in host or host.replace(".", "").isdigit()):
            check_public(host)  # a literal IP address never reaches the resolver
        async with session.get(url, allow_redirects=False) as response:
            if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                url = url.join(to_exact_url(response.headers["Location"]))
                continue
            detail = f"the server answered {response.status}"
            if is_transient_status(response.status):
                raise _TransientError(detail, parse_retry_after(response.headers.get("Retry-After", "")) or 0)
            if response.status != 200:
                raise Invalid("image cannot be fetched", detail)
            data = bytearray()
            async for chunk in response.content.iter_chunked(1 << 16):
                data += chunk
                if len(data) > max_bytes:
                    break
            return bytes(data)
    raise Invalid("image cannot be fetched", f"more than {_MAX_REDIRECTS} redirects")
