"""The `images` stage: replaces each reference to an image with its stored copy and its placeholder text.

A file or a server can change while the record does not, so this runs every time. What it costs is cached.
"""

import base64
import binascii
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from msgspec import structs

from headrace import progress
from headrace.errors import JobError
from headrace.plugin import Invalid
from headrace.plugins.chat.conversation import WITH_IMAGES, Image
from headrace.plugins.chat.settings import RenderingSettings
from headrace.plugins.images.fetching import fetch_images
from headrace.plugins.images.pictures import Picture, store_picture
from headrace.plugins.images.processor import Processor
from headrace.shards.parts import DropEntry, Item, Listing, Part, RecordIndex
from headrace.steps.stage import PartContext, Workspace
from headrace.store.hashing import DIGEST_SIZE, digest, digest_value, fingerprint
from headrace.strings.urls import scheme


def images(workspace: Workspace, listing: Listing) -> Listing:
    gallery = _Gallery(workspace, listing)
    with progress.bar("images", len(listing.parts), "part") as bar:
        parts = []
        for part in listing.parts:
            parts.append(gallery.resolved(part) if WITH_IMAGES in part.notes else part)
            bar.update()
    return listing.with_parts(parts)


class _Gallery:
    def __init__(self, workspace: Workspace, listing: Listing) -> None:
        self._workspace, self._store, self._folders = workspace, workspace.store, listing.folders
        source = workspace.job.sources[listing.source]
        kind = workspace.job.kinds[source.kind]
        self._kind: Any = kind.plugin
        self._settings = cast(RenderingSettings, kind.settings)
        self._limits = self._settings.max_image_bytes, self._settings.max_pixels
        self._description = workspace.recipes[source.kind].get("processor")
        if not self._description:
            part = next(part for part in listing.parts if WITH_IMAGES in part.notes)
            first = next((item.record for item in self._items(part) if any(self._images(item))), 0)
            origin = self._store.get_value(part.record_index, RecordIndex).origin(part.origins, first)
            raise JobError(
                f"{origin} has an image, and {workspace.job.model} takes none. "
                "Name a model that does, or set `images: drop` to train without them."
            )
        self._fetched: dict[str, Picture | Invalid] = {}

    def resolved(self, part: Part) -> Part:
        store = self._store
        items = self._items(part)
        record_index = store.get_value(part.record_index, RecordIndex)
        self._fetch(
            {i.source for item in items for i in self._images(item) if scheme(i.source) in ("http", "https")}
        )
        identities, notes = bytearray(record_index.identities), Counter(part.notes)
        kept, drops = [], []
        for item in items:
            file = part.origins[record_index.pieces[item.record]].file
            try:
                pictures = [(image, self._picture(image.source, file)) for image in self._images(item)]
                for image, picture in pictures:
                    image.source, image.text = picture.name, self._expansion(picture.size)
            except Invalid as why:
                drops.append(DropEntry(item.record, why.reason, why.detail, True))
                continue
            notes["images shrunk to max_pixels"] += sum(picture.shrunk for _, picture in pictures)
            # Two records are duplicates if their images are, whatever those are called.
            identity = fingerprint(self._kind.identity(item.value))
            identities[item.record * DIGEST_SIZE : (item.record + 1) * DIGEST_SIZE] = identity
            kept.append(item)
        return structs.replace(
            part,
            data=store.put_value(kept),
            record_index=store.put_value(structs.replace(record_index, identities=bytes(identities))),
            drops=(*part.drops, store.put_value(drops)),
            notes=dict(+notes),
        )

    def _items(self, part: Part) -> list[Item[Any]]:
        return PartContext(self._store, part).items(self._kind.record_type)

    def _images(self, item: Item[Any]) -> Iterator[Image]:
        for conversation in self._kind.conversations(item.value):
            yield from (image for message in conversation.messages for image in message.images)

    def _fetch(self, urls: set[str]) -> None:
        """An image that has arrived once is not asked for again. One that has failed is, in the next run."""

        def receive(url: str, found: bytes | Invalid) -> None:
            try:
                picture = self._fetched[url] = self._stored(found)
                self._store.cache_put(self._key(url), picture)
            except Invalid as why:
                self._fetched[url] = why

        for url in urls - self._fetched.keys():
            if picture := self._recalled(url):
                self._fetched[url] = picture
        if missing := sorted(urls - self._fetched.keys()):
            fetch_images(missing, self._settings.image_hosts, self._limits[0], receive)

    def _picture(self, source: str, file: str) -> Picture:
        if source in self._fetched:
            found = self._fetched[source]
            if isinstance(found, Invalid):
                raise Invalid(found.reason, found.detail)
            return found
        if source.startswith("data:"):
            try:
                return self._stored(base64.b64decode(source.partition(",")[2]))
            except (binascii.Error, ValueError):
                raise Invalid("not an image", "its data URI is not valid base64") from None
        try:
            return self._stored(self._read(source, file))
        except Invalid as why:
            raise Invalid(why.reason, f"{source[:200]}: {why.detail}") from None

    def _read(self, name: str, file: str) -> bytes:
        """A path starts beside the record's file, or else at the top of the source's folder."""
        folders = [Path(folder).resolve() for folder in self._folders.get(file, ())]
        try:
            inside = [p for f in folders if (p := (f / name).resolve()).is_relative_to(folders[-1])]
            if scheme(name) or not inside:
                raise Invalid("image path refused", "it is not inside the source's folder")
            with next(path for path in inside if path.is_file()).open("rb") as stream:
                return stream.read(self._limits[0] + 1)
        except (StopIteration, OSError, ValueError) as error:
            raise Invalid(
                "image cannot be read", getattr(error, "strerror", "there is no such file")
            ) from None

    def _stored(self, data: bytes | Invalid) -> Picture:
        if isinstance(data, Invalid):
            raise data
        content = digest(data)
        picture = self._recalled(content)
        if picture is None:
            picture = store_picture(self._store, data, *self._limits)
            self._store.cache_put(self._key(content), picture)
        return picture

    def _recalled(self, name: str) -> Picture | None:
        picture = self._store.cache_get(self._key(name), Picture)
        return picture if picture and self._store.has(picture.name) else None

    def _key(self, name: str) -> str:
        trusted = self._settings.image_hosts if scheme(name) else None  # jobs that share a store may differ
        return digest_value("picture", name, self._limits, trusted)

    def _expansion(self, size: tuple[int, int]) -> str:
        key = digest_value("expansion", self._description, size)
        text = self._store.cache_get(key, str)
        if text is None:
            try:
                text = self._processor.expansion(size)
            except ValueError as error:
                raise Invalid("image refused by the processor", str(error)) from None
            self._store.cache_put(key, text)
        return text

    @cached_property
    def _processor(self) -> Processor:
        assert self._description is not None
        return Processor(self._workspace.base_model, self._description)
