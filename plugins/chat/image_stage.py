"""The `images` stage: replaces each reference to an image with its stored copy and its placeholder tokens.

A file or a server can change while the record does not, so the stage runs every time. Its expensive work
(downloading, decoding and running the processor) is cached for each image.
"""

import base64
import binascii
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, cast

from msgspec import structs

from headrace import progress
from headrace.errors import JobError
from headrace.plugin import Invalid
from headrace.plugins.chat.conversation import Image
from headrace.plugins.chat.placeholders import has_images
from headrace.plugins.chat.settings import RenderingSettings
from headrace.plugins.images.decoding import StoredImage, store_image
from headrace.plugins.images.fetching import fetch_images
from headrace.plugins.images.processor import Processor
from headrace.shards.parts import DropEntry, Item, Listing, Part, RecordIndex
from headrace.steps.stage import PartContext, Workspace
from headrace.store.hashing import DIGEST_SIZE, digest, digest_value, fingerprint
from headrace.strings.file_names import from_portable_path
from headrace.strings.urls import scheme


def resolve_images(workspace: Workspace, listing: Listing) -> Listing:
    """Store the images of one source, and return its parts with records that refer to the stored copies."""
    resolver = _ImageResolver(workspace, listing)
    with progress.open_bar("images", len(listing.parts), "part") as bar:
        parts = []
        for part in listing.parts:
            parts.append(resolver.resolve(part) if has_images(part) else part)
            bar.update()
    return listing.with_parts(parts)


class _ImageResolver:
    """Loads the images of one source from URLs, data URIs and paths. Refuses a model that takes no images."""

    def __init__(self, workspace: Workspace, listing: Listing) -> None:
        self._workspace = workspace
        self._store = workspace.store
        self._folders = listing.folders
        source = workspace.job.sources[listing.source]
        kind = workspace.job.kinds[source.kind]
        self._kind: Any = kind.plugin
        self._settings = cast(RenderingSettings, kind.settings)
        self._processor_spec = workspace.recipes[source.kind].get("processor")
        if not self._processor_spec:
            part = next(filter(has_images, listing.parts))
            first = next((item.record for item in self._read_items(part) if any(self._iter_images(item))), 0)
            origin = self._store.get_value(part.record_index, RecordIndex).origin(part.origins, first)
            raise JobError(
                f"{origin} has an image, and {workspace.job.model} takes none. "
                "Name a model that does, or set `images: drop` to train without them."
            )
        self._downloads: dict[str, StoredImage | Invalid] = {}
        """By URL, the image or the reason why it is unusable."""

    def resolve(self, part: Part) -> Part:
        """Return the part with its images resolved. A record with an unusable image is dropped as invalid."""
        store = self._store
        items = self._read_items(part)
        record_index = store.get_value(part.record_index, RecordIndex)
        sources = {image.source for item in items for image in self._iter_images(item)}
        self._download({source for source in sources if scheme(source) in ("http", "https")})
        identities = bytearray(record_index.identities)
        notes = Counter(part.notes)
        valid_items, drops = [], []
        for item in items:
            record_file = part.origins[record_index.pieces[item.record]].file
            try:
                pairs = [(image, self._load(image.source, record_file)) for image in self._iter_images(item)]
                for image, stored in pairs:
                    image.text = self._placeholder_text(stored.size)
                    image.source = stored.digest
            except Invalid as error:
                drops.append(DropEntry(item.record, error.reason, error.detail, True))
                continue
            notes["images shrunk to max_pixels"] += sum(stored.is_shrunk for _, stored in pairs)
            # Deduplication must compare the images' content, not their URLs or paths.
            identity = fingerprint(self._kind.identity(item.value))
            identities[item.record * DIGEST_SIZE : (item.record + 1) * DIGEST_SIZE] = identity
            valid_items.append(item)
        return structs.replace(
            part,
            data=store.put_value(valid_items),
            record_index=store.put_value(structs.replace(record_index, identities=bytes(identities))),
            drops=(*part.drops, store.put_value(drops)),
            notes=dict(+notes),  # without the counts that are 0
        )

    def _read_items(self, part: Part) -> list[Item[Any]]:
        return PartContext(self._store, part).items(self._kind.record_type)

    def _iter_images(self, item: Item[Any]) -> Iterator[Image]:
        for conversation in self._kind.conversations(item.value):
            yield from (image for message in conversation.messages for image in message.images)

    def _download(self, urls: set[str]) -> None:
        """Add `urls` to `_downloads`. Only successes are cached, so the next run tries a failed URL again."""

        def on_result(url: str, result: bytes | Invalid) -> None:
            if isinstance(result, Invalid):
                self._downloads[url] = result
                return
            try:
                stored = self._downloads[url] = self._store_bytes(result)
                self._store.cache_put(self._cache_key(url), stored)
            except Invalid as error:
                self._downloads[url] = error

        for url in urls - self._downloads.keys():
            if stored := self._get_cached(url):
                self._downloads[url] = stored
        if missing := sorted(urls - self._downloads.keys()):
            fetch_images(missing, self._settings.image_hosts, self._settings.max_image_bytes, on_result)

    def _load(self, source: str, record_file: str) -> StoredImage:
        """Return the stored copy of a downloaded URL, a data URI or a path, or raise `Invalid`."""
        if source in self._downloads:
            result = self._downloads[source]
            if isinstance(result, Invalid):
                raise Invalid(result.reason, result.detail)
            return result
        if source.startswith("data:"):
            try:
                return self._store_bytes(base64.b64decode(source.partition(",")[2]))
            except (binascii.Error, ValueError):
                raise Invalid("not an image", "its data URI is not valid base64") from None
        try:
            return self._store_bytes(self._read_file(source, record_file))
        except Invalid as error:
            raise Invalid(error.reason, f"{source[:200]}: {error.detail}") from None

    def _read_file(self, name: str, record_file: str) -> bytes:
        """Read a path that is relative to the record's file, or else to the top of the source's folder.

        Records are untrusted, so the path must stay inside the source's folder once links are resolved. One
        byte more than `max_image_bytes` is read, which is enough to tell that a file is too large.
        """
        folders = [from_portable_path(folder).resolve() for folder in self._folders.get(record_file, ())]
        try:
            paths = [(folder / name).resolve() for folder in folders]
            allowed_paths = [path for path in paths if path.is_relative_to(folders[-1])]
            if scheme(name) or not allowed_paths:
                raise Invalid("image path refused", "it is not inside the source's folder")
            with next(path for path in allowed_paths if path.is_file()).open("rb") as stream:
                return stream.read(self._settings.max_image_bytes + 1)
        except (StopIteration, OSError, ValueError) as error:
            raise Invalid(
                "image cannot be read", getattr(error, "strerror", "there is no such file")
            ) from None

    def _store_bytes(self, data: bytes) -> StoredImage:
        """Validate and store an image, unless the same bytes were stored before under the same limits."""
        data_digest = digest(data)
        stored = self._get_cached(data_digest)
        if stored is None:
            stored = store_image(self._store, data, self._settings.max_image_bytes, self._settings.max_pixels)
            self._store.cache_put(self._cache_key(data_digest), stored)
        return stored

    def _get_cached(self, url_or_digest: str) -> StoredImage | None:
        """Return the cached image, if its file is still in the store."""
        stored = self._store.cache_get(self._cache_key(url_or_digest), StoredImage)
        return stored if stored and self._store.has(stored.digest) else None

    def _cache_key(self, url_or_digest: str) -> str:
        limits = self._settings.max_image_bytes, self._settings.max_pixels
        # Jobs that share a store may trust different hosts.
        trusted_hosts = self._settings.image_hosts if scheme(url_or_digest) else None
        return digest_value("picture", url_or_digest, limits, trusted_hosts)

    def _placeholder_text(self, size: tuple[int, int]) -> str:
        """Return the placeholder tokens for an image of this size. The processor is loaded only on a miss."""
        key = digest_value("expansion", self._processor_spec, size)
        text = self._store.cache_get(key, str)
        if text is None:
            try:
                text = self._processor.expand_image_token(size)
            except ValueError as error:
                raise Invalid("image refused by the processor", str(error)) from None
            self._store.cache_put(key, text)
        return text

    @cached_property
    def _processor(self) -> Processor:
        assert self._processor_spec is not None
        return Processor(self._workspace.base_model, self._processor_spec)
