"""Reads the examples that a job's scorers rate, from the held-out split of a manifest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from headrace.manifest import SourceEntry, read_examples, read_manifest
from headrace.plugin.examples import Example, HasExamples, Prompt
from headrace.shards.groups import GroupReader
from headrace.shards.parts import Item
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

_DEFAULT_MAX_NEW_TOKENS = 256


@dataclass(frozen=True)
class ExampleSet:
    """The examples of a manifest's held-out records, and the kind that knows their format."""

    kind: HasExamples
    by_source: dict[str, list[Example]]
    max_new_tokens: int | None

    @cached_property
    def examples(self) -> list[Example]:
        return [example for examples in self.by_source.values() for example in examples]

    @cached_property
    def prompts(self) -> list[Prompt]:
        """The prompt of each of `examples`. Its limit is its own, so that new records change no other's."""
        return [
            Prompt(
                tuple(example.prompt_ids),
                self.max_new_tokens or max(_DEFAULT_MAX_NEW_TOKENS, 2 * example.reference_tokens),
                tuple(example.images),
            )
            for example in self.examples
        ]


def load_examples(workspace: Workspace, manifest: StorePath, *, from_records: bool = False) -> ExampleSet:
    """Return the held-out examples. Those of one source that are alike count once.

    They are those of the `examples` task if the job has `scorers`, or with `from_records`.
    """
    job, (store, contents) = workspace.job, read_manifest(manifest)
    kind = workspace.create_kind(contents, contents.kind)
    assert isinstance(kind, HasExamples)
    parts = read_examples(manifest).parts if job.scorers or from_records else None
    by_source = {}
    for number, source in enumerate(contents.sources):
        distinct: dict[str, Example] = {}
        for example in (
            _iter_listed(store, source, parts[number]) if parts else kind.read_shard_examples(source)
        ):
            distinct.setdefault(identify(example), example)
        if distinct:
            by_source[source.name] = list(distinct.values())
    return ExampleSet(kind, by_source, job.max_new_tokens)


def identify(example: Example) -> str:
    """Return a name for an example that is the same for all models."""
    return digest_value(example.prompt_ids, example.images, example.reference)[:16]


def digest_scoring(workspace: Workspace, manifest: StorePath) -> object:
    """Return `Job.scoring_inputs`, with what the scorers read of the records, which no shard holds."""
    job = workspace.job
    return (job.scoring_inputs, read_examples(manifest).parts) if job.scorers else job.scoring_inputs


def _iter_listed(store: Store, source: SourceEntry, names: Sequence[str]) -> Iterator[Example]:
    """Yield the examples of the records that `select` has kept. `names` has a list for each shard."""
    for group, shard_numbers in source.groups_with_shard_numbers("held_out"):
        for number, (shard, rows) in zip(shard_numbers, GroupReader(store, group).iter_shards(), strict=True):
            records = set(np.unique(shard.column("record")[rows]).tolist())
            items = store.get_value(names[number], list[Item[Example]])
            yield from (item.value for item in items if item.record in records)
