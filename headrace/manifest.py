"""The manifest: names a job's shards, says which samples are in which split, and holds the account."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.errors import JobError
from headrace.shards.accounting import Account, DropLine
from headrace.shards.groups import Group
from headrace.shards.parts import Origin
from headrace.store import Store
from headrace.store.hashing import digest, digest_value
from headrace.store.paths import StorePath, copy_file, to_store_path, write_file
from headrace.store.versions import check_format

FORMAT = 1

Split = Literal["train", "held_out"]


class ShardEntry(Struct):
    shard: str
    record_index: str = msgspec.field(name="ledger")
    origins: list[Origin]


class SourceEntry(Struct):
    name: str
    kind: str
    weight: float | None
    account: Account
    shards: list[ShardEntry]
    train: list[Group]
    held_out: list[Group]
    tables: dict[str, list[str]]
    tokens: int = 0
    trained_tokens: int = 0

    def groups(self, split: Split) -> list[Group]:
        return self.train if split == "train" else self.held_out

    def groups_with_shard_numbers(self, split: Split) -> Iterator[tuple[Group, list[int]]]:
        """Each group, with the places in `shards` of its own. A name can occur there twice."""
        entries = enumerate(self.shards)
        for group in self.groups(split):
            yield group, [next(n for n, entry in entries if entry.shard == name) for name in group.shards]


class Manifest(Struct):
    format: int
    kind: str
    recipes: dict[str, dict[str, Any]]
    capacity: int
    shuffle: bool
    bucketed: bool
    sources: list[SourceEntry]
    excluded: dict[str, int] = {}
    """By source with `role: exclude`, its records."""

    def groups(self, split: Split) -> list[Group]:
        return [group for source in self.sources for group in source.groups(split)]

    def fill(self, sources: Iterable[SourceEntry]) -> float | None:
        """The share of their training rows that is not padding."""
        groups = [group for source in sources for group in source.train]
        rows = sum(group.rows if self.shuffle else group.ordered_rows for group in groups)
        return sum(group.tokens for group in groups) / (rows * self.capacity) if rows else None

    def content_digest(self, split: Split) -> str:
        """A digest of all that the split's batches depend on, which leaves out names, origins and counts."""
        sources = [
            (n, s.weight, s.groups(split), s.tables) for n, s in enumerate(self.sources) if s.groups(split)
        ]
        return digest_value(self.kind, self.recipes, self.capacity, self.shuffle, self.bucketed, sources)


class _Versioned(Struct):
    format: int


def publish_manifest(store: Store, manifest: Manifest, drops: Path) -> StorePath:
    data = msgspec.json.encode(manifest, order="deterministic")
    path = manifest_path(store, digest(data))
    copy_file(drops, drops_file(path))
    write_file(path, data, durable=True)
    return path


def manifest_path(store: Store, name: str) -> StorePath:
    return store.root / "manifests" / f"{name}.json"


def read_drops(manifest: StorePath) -> Iterator[DropLine]:
    decode, path = msgspec.json.Decoder(DropLine).decode, drops_file(manifest)
    with path.open("rb") if isinstance(path, Path) else BytesIO(path.read_bytes()) as lines:
        yield from map(decode, lines)


def drops_file(manifest: StorePath) -> StorePath:
    return manifest.with_suffix(".drops.jsonl")


def read_manifest(path: str | StorePath) -> tuple[Store, Manifest]:
    """A manifest lies in `manifests/` of its store, so its path gives the store too."""
    path = to_store_path(path)
    try:
        data = path.read_bytes()
        check_format(str(path), msgspec.json.decode(data, type=_Versioned).format, FORMAT)
        return Store.at(path.parent.parent), msgspec.json.decode(data, type=Manifest)
    except OSError as error:
        raise JobError(
            f"Cannot read the manifest {path}: {error.strerror or 'there is no such file'}."
        ) from None
    except msgspec.DecodeError as error:
        raise JobError(f"{path} is not a manifest from `headrace prepare`: {error}.") from None
