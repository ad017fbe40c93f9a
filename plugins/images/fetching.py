"""Fetches the images that records name by URL. Records are untrusted, so only public hosts are asked."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Collection, Iterable

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from headrace.plugin import Invalid
from headrace.plugins.sources.downloads import run_to_end
from headrace.strings.urls import redact

TIMEOUT_SECONDS = 15.0
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)

_AT_ONCE = 16
_REDIRECTS = 5


def fetch_images(
    urls: Iterable[str],
    hosts: Collection[str],
    max_bytes: int,
    receive: Callable[[str, bytes | Invalid], None],
) -> None:
    """`hosts` may be private. `receive` runs on a thread, as each image arrives, so few are in memory."""
    allowed, waiting = {host.lower() for host in hosts}, iter(urls)

    async def work(session: aiohttp.ClientSession) -> None:
        for url in waiting:
            found: bytes | Invalid
            try:
                found = await _with_retries(session, url, allowed, max_bytes)
            except Invalid as why:
                found = Invalid(why.reason, f"{redact(url)[:200]}: {why.detail}")
            await asyncio.to_thread(receive, url, found)

    async def everything() -> None:
        # No proxy is taken from the environment, since a proxy would resolve names past the guard.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_Guard(allowed)), cookie_jar=aiohttp.DummyCookieJar()
        ) as session:
            await asyncio.gather(*(work(session) for _ in range(_AT_ONCE)))

    run_to_end(everything())


class _Guard(aiohttp.ThreadedResolver):
    """The addresses that it checks are those that are connected to, so a name cannot change in between."""

    def __init__(self, allowed: set[str]) -> None:
        super().__init__()
        self._allowed = allowed

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for each in found if host.lower() not in self._allowed else ():
            check_public(each["host"])
        return found


def check_public(address: str) -> None:
    try:
        parsed = ipaddress.ip_address(address)
        parsed = getattr(parsed, "ipv4_mapped", None) or getattr(parsed, "sixtofour", None) or parsed
        public = parsed.is_global and not (parsed.is_multicast or parsed.is_reserved)
    except ValueError:  # such as 127.1, which the system would still connect to
        public = False
    if not public:
        raise Invalid("image host refused", f"{address} is not public; `image_hosts` lists hosts to trust")


class _Passing(Exception):
    """An answer that may be another next time."""


async def _with_retries(session: aiohttp.ClientSession, url: str, allowed: set[str], max_bytes: int) -> bytes:
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await _get(session, URL(url), allowed, max_bytes)
        except ValueError:
            raise Invalid("image cannot be fetched", "it is not a valid URL") from None
        except (_Passing, aiohttp.ClientError, TimeoutError) as error:
            if (delay := next(delays, None)) is None:
                # aiohttp's messages can hold the whole URL, secrets included.
                cause = error if isinstance(error, _Passing) else type(error).__name__
                raise Invalid("image cannot be fetched", f"{cause}, {len(RETRY_DELAYS) + 1} times") from None
        await asyncio.sleep(delay)


async def _get(session: aiohttp.ClientSession, url: URL, allowed: set[str], max_bytes: int) -> bytes:
    for _ in range(_REDIRECTS + 1):
        host = url.raw_host or ""
        if url.scheme not in ("http", "https") or not host:
            raise ValueError
        if host not in allowed and (":" in host or host.replace(".", "").isdigit()):
            check_public(host)  # an address never reaches the resolver
        async with session.get(url, allow_redirects=False) as response:
            if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                url = url.join(URL(response.headers["Location"]))
                continue
            answer = f"the server answered {response.status}"
            if response.status >= 500 or response.status in (408, 429):
                raise _Passing(answer)
            if response.status != 200:
                raise Invalid("image cannot be fetched", answer)
            data = bytearray()
            async for block in response.content.iter_chunked(1 << 16):
                data += block
                if len(data) > max_bytes:
                    break
            return bytes(data)
    raise Invalid("image cannot be fetched", f"more than {_REDIRECTS} redirects")
