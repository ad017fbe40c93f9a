"""The manifest: the JSON file that describes a job's prepared data, and the functions that store it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.errors import DamagedFileError, JobError
from headrace.shards.accounting import Account, DropLine
from headrace.shards.groups import Group
from headrace.shards.parts import ListingRef, Origin
from headrace.store import Store
from headrace.store.hashing import digest, digest_value
from headrace.store.paths import StorePath, copy_file, to_store_path, write_file
from headrace.store.versions import Versioned, check_format, read_versioned

FORMAT = 1

_DIGEST = re.compile("[0-9a-f]{32}")
_MAX_RAW_VERSIONS = 8
_REBUILD_HINT = "`headrace prepare` writes it again from the sources."

Split = Literal["train", "held_out"]

SCORING_TABLES = ("candidates",)
"""The tables of a source that only evaluation reads, so that a change to them trains nothing."""


class ShardEntry(Struct):
    """One shard of a source, with what it takes to trace a sample back to its file and line."""

    shard: str
    """The shard's name in the store."""
    record_index: str = msgspec.field(name="ledger")
    """The name of its part's `RecordIndex` in the store."""
    origins: list[Origin]
    """Where each piece of its part starts."""


class SourceEntry(Struct):
    """One source in a manifest: its shards, the samples that each split takes from them, and its counts.

    `Kind.show` receives one, and must not change it. Only `name` is stable for plugins. The other members
    may change, though later releases still read the stored form.
    """

    name: str
    """The source's name, as messages and reports show it."""
    kind: str
    """The name of the kind that prepared it, which is a key of `Manifest.recipes`."""
    weight: float | None
    """Its mixing weight relative to the other sources, or None to mix the sources by their size."""
    account: Account
    """How many of its records were read, kept, held out and dropped."""
    shards: list[ShardEntry]
    """One entry for each part, in source order, even if none of the part's samples was selected."""
    train: list[Group]
    """The groups of its training samples."""
    held_out: list[Group]
    """The groups of its held-out samples. They refer to the same shards as `train`."""
    tables: dict[str, list[str]]
    """By name, the Arrow files that the kind's stages stored for the whole source, such as its passages."""
    tokens: int = 0
    """The number of tokens in its training split, as `Kind.token_counts` counts them."""
    trained_tokens: int = 0
    """How many of those tokens count in the loss."""

    def groups(self, split: Split) -> list[Group]:
        """Return the groups of one split."""
        return self.train if split == "train" else self.held_out

    def tables_of(self, split: Split) -> dict[str, list[str]]:
        """Return the tables that a split depends on."""
        unused = SCORING_TABLES if split == "train" else ()
        return {name: digests for name, digests in self.tables.items() if name not in unused}

    def groups_with_shard_numbers(self, split: Split) -> Iterator[tuple[Group, list[int]]]:
        """Yield each group of a split, with the position in `shards` of each of the group's shards.

        Identical parts give shards of the same name, so both lists are matched in order and not by lookup.
        """
        entries = enumerate(self.shards)
        for group in self.groups(split):
            yield group, [next(n for n, entry in entries if entry.shard == name) for name in group.shards]


class Choice(Struct):
    """How a manifest came to have only some of a preparation's training records, under `train.replay`."""

    prepared: str
    """The digest of the manifest that has them all."""
    start: str
    """The run whose model they were chosen for."""
    new_records: int
    replayed_records: int
    update_share: float
    """How much of the run's change to the weights its model keeps."""


class Manifest(Struct):
    """One preparation of a job: all that a loader needs, together with the objects that it names.

    It is stored as `manifests/DIGEST.json` and never changes. It names objects by digest, and so stays valid
    if the whole store is moved. `Kind.collator` receives one, and must not change it.

    `kind`, `recipes`, `capacity` and the `name` of each of `sources` are stable for plugins. The other
    members may change, though later releases still read the stored form.
    """

    format: int
    """The version of the stored format."""
    kind: str
    """The name of the job's kind, whose collator builds the batches of all sources."""
    recipes: dict[str, dict[str, Any]]
    """By name of kind, what `Kind.resolve` returned, for every kind in the job."""
    capacity: int
    """The total `length` that one row of a batch holds, such as `seq_len` tokens. See `Kind.capacity`."""
    shuffle: bool
    """The job's `shuffle`, which is the loader's default."""
    bucketed: bool
    """Whether each training step takes its samples from one bucket. See `headrace.plans.bucketed`."""
    sources: list[SourceEntry]
    """The job's sources in order, without those that have `role: exclude`. `Row.source` indexes this."""
    excluded: dict[str, int] = {}
    """By name, the number of records of each source that has `role: exclude`."""
    validation: str | msgspec.UnsetType = msgspec.UNSET
    """If the job has a validation split, the digest of a manifest that has it in place of `held_out`."""
    choice: Choice | msgspec.UnsetType = msgspec.UNSET
    """Set if `train` lists only the new and the replayed records. The accounts are those of all."""

    def groups(self, split: Split) -> list[Group]:
        """Return the groups of one split, from all sources."""
        return [group for source in self.sources for group in source.groups(split)]

    def packing_efficiency(self, sources: Iterable[SourceEntry]) -> float | None:
        """Return the fraction of these sources' training rows that is not padding, or None without rows."""
        groups = [group for source in sources for group in source.train]
        rows = sum(group.rows if self.shuffle else group.ordered_rows for group in groups)
        return sum(group.tokens for group in groups) / (rows * self.capacity) if rows else None

    def content_digest(self, split: Split) -> str:
        """Return a digest of what a split's batches depend on, which excludes names, origins and counts."""
        sources = [
            (number, source.weight, source.groups(split), source.tables_of(split))
            for number, source in enumerate(self.sources)
            if source.groups(split)
        ]
        return digest_value(self.kind, self.recipes, self.capacity, self.shuffle, self.bucketed, sources)


class _FormatHeader(Struct):
    """The one field that manifests of every version have, so that it can be checked before the rest."""

    format: int


class ManifestTopics(Versioned):
    """The file beside a manifest that says how its records are related. Training does not depend on it.

    It is missing where the record indexes say all, and for a manifest of release 0.1.0.
    """

    parts: list[list[str]] = msgspec.field(default_factory=list)
    """For each shard of each source, the name of its `Topics` in the store, or the empty string."""
    near_copies: str = ""
    """The name of the two arrays of `NearCopies` in the store, or the empty string."""


class ManifestExamples(Versioned):
    """The file beside a manifest that holds what `scorers` need. Training does not depend on it."""

    parts: list[list[str]]
    """For each shard of each source, the name in the store of its `Example`s, as a list of `Item`."""


class RawSource(Struct, frozen=True):
    """The raw parts of one source, as `download` stored them."""

    name: str
    reader: str
    """The name of the source plugin that reads their pieces."""
    listing: ListingRef


class ManifestRaw(Versioned):
    """The file beside a manifest by which `headrace erase` finds a record that has since left its source."""

    sources: list[RawSource]


def publish_manifest(store: Store, manifest: Manifest, drops: Path, topics: ManifestTopics) -> StorePath:
    """Store a manifest with its topics and its file of dropped records, and return its path.

    The manifest is written last, so that one that exists always has the other two.
    """
    data = msgspec.json.encode(manifest, order="deterministic")
    path = manifest_path(store, digest(data))
    copy_file(drops, drops_path(path))
    if topics.near_copies or any(map(any, topics.parts)):
        write_file(topics_path(path), msgspec.json.encode(topics), durable=True)
    write_file(path, data, durable=True)
    return path


def publish_variant(original: StorePath, manifest: Manifest, *, is_trained: bool = True) -> StorePath:
    """Store a manifest that selects other samples of the same shards.

    One that is to be trained on gets copies of the files beside the original.
    """
    data = msgspec.json.encode(manifest, order="deterministic")
    path = original.with_name(f"{digest(data)}.json")
    for source, copy in zip(list_companions(original), list_companions(path), strict=True):
        if is_trained and source.exists():
            write_file(copy, source.read_bytes(), durable=True)
    write_file(path, data, durable=True)
    return path


def list_companions(manifest: StorePath) -> list[StorePath]:
    """Return the paths of the files that may lie beside a manifest. All but the first name objects."""
    return [drops_path(manifest), topics_path(manifest), examples_path(manifest), raw_path(manifest)]


def manifest_path(store: Store, name: str) -> StorePath:
    """Return the path of the manifest whose digest is `name`."""
    return store.root / "manifests" / f"{name}.json"


def read_drops(manifest: StorePath) -> Iterator[DropLine]:
    """Yield the dropped records of the manifest at that path."""
    decoder = msgspec.json.Decoder(DropLine)
    path = drops_path(manifest)
    with path.open("rb") if isinstance(path, Path) else BytesIO(path.read_bytes()) as lines:
        yield from map(decoder.decode, lines)


def drops_path(manifest: StorePath) -> StorePath:
    """Return the path of the file that lists a manifest's dropped records."""
    return manifest.with_suffix(".drops.jsonl")


def topics_path(manifest: StorePath) -> StorePath:
    """Return the path of a manifest's `ManifestTopics`."""
    return manifest.with_suffix(".topics")


def examples_path(manifest: StorePath) -> StorePath:
    """Return the path of a manifest's `ManifestExamples`. It exists if a job with scorers has prepared it."""
    return manifest.with_suffix(".examples")


def raw_path(manifest: StorePath) -> StorePath:
    """Return the path of a manifest's `ManifestRaw`. Release 0.1.0 wrote none."""
    return manifest.with_suffix(".raw")


def add_raw_sources(manifest: StorePath, sources: list[RawSource]) -> None:
    """Note what a manifest was prepared from. Sources that differ only in unread keys give the same one."""
    known: list[RawSource] = []
    with suppress(FileNotFoundError, DamagedFileError):
        known = read_versioned(raw_path(manifest), ManifestRaw).sources
    if added := [source for source in sources if source not in known]:
        first = known[: len(sources)]  # always kept, since a run has trained on them
        later = [*known[len(sources) :], *added]
        raw = ManifestRaw(first + later[-_MAX_RAW_VERSIONS * len(sources) :])
        write_file(raw_path(manifest), msgspec.json.encode(raw), durable=True)


def find_prepared(manifest: StorePath) -> StorePath:
    """Return the manifest that this one has chosen its records from, or else this one."""
    store, contents = read_manifest(manifest)
    return manifest_path(store, contents.choice.prepared) if isinstance(contents.choice, Choice) else manifest


def read_examples(manifest: StorePath) -> ManifestExamples:
    """Return the examples of the manifest at that path, or raise `JobError` if it has none."""
    if not examples_path(manifest).exists():
        raise JobError(f"scorers: {manifest} was prepared without them. Run `headrace prepare` again.")
    return read_versioned(examples_path(manifest), ManifestExamples, cure=_REBUILD_HINT)


def find_validation(manifest: StorePath) -> StorePath | None:
    """Return the manifest whose held-out split is the validation split of this one, if there is one."""
    store, contents = read_manifest(manifest)
    return manifest_path(store, contents.validation) if isinstance(contents.validation, str) else None


def read_topics(manifest: StorePath) -> ManifestTopics:
    """Return the topics of the manifest at that path, which are empty if it has no such file."""
    path = topics_path(manifest)
    return read_versioned(path, ManifestTopics, cure=_REBUILD_HINT) if path.exists() else ManifestTopics()


def read_manifest(path: str | StorePath) -> tuple[Store, Manifest]:
    """Read a manifest, and return it with its store, which is the parent of its `manifests/` folder."""
    path = to_store_path(path)
    try:
        data = path.read_bytes()
        check_format(str(path), msgspec.json.decode(data, type=_FormatHeader).format, FORMAT)
        if _DIGEST.fullmatch(path.stem) and digest(data) != path.stem:
            raise DamagedFileError(f"The manifest {path} does not match its digest. {_REBUILD_HINT}")
        return Store.at(path.parent.parent), msgspec.json.decode(data, type=Manifest)
    except OSError as error:
        raise JobError(
            f"Cannot read the manifest {path}: {error.strerror or 'there is no such file'}."
        ) from None
    except msgspec.DecodeError as error:
        if _DIGEST.fullmatch(path.stem):
            raise DamagedFileError(f"The manifest {path} is corrupt ({error}). {_REBUILD_HINT}") from None
        raise JobError(f"{path} is not a manifest from `headrace prepare`: {error}.") from None
