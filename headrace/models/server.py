"""A model behind an OpenAI-compatible API, and the cache of its replies."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import msgspec

from headrace import progress
from headrace.errors import HeadraceError, JobError
from headrace.settings.secrets import read_secret
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.reply_cache import ReplyCache
from headrace.strings.urls import scheme

if TYPE_CHECKING:
    from headrace.models.api_client import ApiClient

DEFAULT_TIMEOUT = 120.0
DEFAULT_CONCURRENCY = 8

_MAX_NAMES_SHOWN = 20
_OTHER_PARTS = ("tool_calls", "refusal", "reasoning", "reasoning_content")


class Choice(msgspec.Struct):
    """A server's reply to one request."""

    message: dict[str, Any]
    finish_reason: str | None = None

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason == "length"


class _ChatCompletion(msgspec.Struct):
    choices: Annotated[list[Choice], msgspec.Meta(min_length=1)]


class _Message(msgspec.Struct):
    """The types that the keys of `Choice.message` must have."""

    role: str = "assistant"
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _ModelEntry(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_ModelEntry]


def is_server_url(name: str) -> bool:
    return scheme(name) in ("http", "https")


async def list_models(client: "ApiClient") -> list[str]:
    """Return the names of the models that a server lists. vLLM lists its adapters too."""
    models = await client.request("models", None, lambda data: msgspec.json.decode(data, type=_ModelList))
    return [model.id for model in models.data]


def check_url(url: str) -> str:
    """Return an API's base URL without a final slash, or raise `ValueError`."""
    parts = urlsplit(url)
    if not (is_server_url(url) and parts.hostname and parts.port != 0):
        raise ValueError("expected the address of an API, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query:
        raise ValueError("the address is stored and shown, so it cannot hold a password or a query.")
    return url.rstrip("/").removesuffix("/chat/completions")


@dataclass(frozen=True)
class Server:
    """How to reach a model on a server."""

    url: str
    model_name: str | None = None
    """None stands for the only model that the server lists."""
    api_key: str | None = None
    """A reference to the key: see `headrace.settings.secrets`."""
    timeout: float = DEFAULT_TIMEOUT
    concurrency: int = DEFAULT_CONCURRENCY
    uses_cache: bool = True
    """If False, every request is sent, and its reply replaces the cached one."""

    def read_key(self) -> str:
        """Return the API key, or the empty string if there is none."""
        key = read_secret(self.api_key, self.url) if self.api_key else os.environ.get("OPENAI_API_KEY", "")
        if not (key.strip().isascii() and key.strip().isprintable()):
            raise JobError(f"{self.url}: the API key holds a line break, or a character that is not ASCII.")
        return key.strip()

    def complete(
        self,
        requests: Sequence[Mapping[str, Any]],
        store: Store,
        *,
        check: Callable[[Choice], object] = lambda _: None,
        on_reuse: Callable[[int], None] = lambda _: None,
    ) -> list[Choice]:
        """Return the greedy reply to each chat completion request, and ask only for those not cached.

        A reply for which `check` raises `ValueError` is asked for again, and never cached. Raise
        `HeadraceError` if any request fails in the end. The replies until then stay in the cache.
        """
        from headrace.models.api_client import ApiClient  # imports aiohttp

        client = ApiClient(self.url, self.read_key(), self.timeout)
        name = self.model_name or asyncio.run(self._find_only_model(client))
        keys = list(map(digest_value, requests))
        with ReplyCache(store, (self.url, name), Choice) as cache:
            bodies = {
                key: {"model": name, "temperature": 0, **request}
                for key, request in zip(keys, requests, strict=True)
                if not (self.uses_cache and key in cache)
            }
            if reused := sum(key not in bodies for key in keys):
                on_reuse(reused)
            try:
                asyncio.run(self._request_all(client, bodies, cache, check))
            except HeadraceError as error:
                kept = sum(key in cache for key in keys) if self.uses_cache else 0  # else they may be old
                outcome = f" {kept:,} of {len(keys):,} replies are kept for the next attempt." * bool(kept)
                raise type(error)(f"{error}{outcome}") from None
            return [cache[key] for key in keys]

    async def _find_only_model(self, client: "ApiClient") -> str:
        async with client:
            names = await list_models(client)
        if len(names) != 1:
            listed = ", ".join(names[:_MAX_NAMES_SHOWN]) + ", and more" * (len(names) > _MAX_NAMES_SHOWN)
            raise JobError(
                f"{self.url} lists {len(names)} models, so name one, with --model-name or the judge's `model`"
                f"{': ' * bool(names)}{listed}."
            )
        return names[0]

    async def _request_all(
        self,
        client: "ApiClient",
        bodies: Mapping[str, dict[str, Any]],
        cache: ReplyCache[Choice],
        check: Callable[[Choice], object],
    ) -> None:
        """Send the requests. After a failure no more begin, but those that are open may still finish."""
        pending, errors = iter(bodies.items()), []

        def read(data: bytes) -> Choice:
            choice = msgspec.json.decode(data, type=_ChatCompletion).choices[0]
            msgspec.convert(choice.message, _Message)
            has_parts = (
                any(map(choice.message.get, _OTHER_PARTS)) or choice.message.get("content") is not None
            )
            if not (has_parts or choice.finish_reason in ("length", "content_filter")):
                raise ValueError("a message without `content`")
            if choice.finish_reason in ("error", "abort"):
                raise ValueError(f"the `finish_reason` {choice.finish_reason}")
            check(choice)
            return choice

        async def work() -> None:
            for key, body in pending:
                try:
                    cache[key] = await client.request("chat/completions", body, read)
                except HeadraceError as error:
                    errors.append(error)
                    client.stop_retrying()
                if errors:
                    return
                bar.update()

        with progress.open_bar(f"ask {self.url}", len(bodies), "request") as bar:
            async with client:
                await asyncio.gather(*(work() for _ in range(self.concurrency)))
        if errors:
            raise errors[0]
