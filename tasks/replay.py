"""The `replay` task: from a manifest of all records to one of the new records and some old ones."""

import logging

import numpy as np
from msgspec import structs

from headrace.manifest import Choice, SourceEntry, publish_variant, read_manifest
from headrace.orchestration.task import job_name, task
from headrace.plans.replay import ReplaySource, choose_records
from headrace.plans.seeds import derive_seed
from headrace.runs.seen import Seen, find_seen
from headrace.shards.subset import GroupRecords
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_MAX_REPEATS = 4


@task("replay", subject=job_name)
def replay(workspace: Workspace, prepared: StorePath, start: str) -> StorePath:
    """Publish the manifest that continues the model of the run `start`. The same inputs give the same one."""
    job, (store, contents) = workspace.job, read_manifest(prepared)
    seen = find_seen(store, start)
    records = [GroupRecords.read(store, source.train) for source in contents.sources]
    sources = [
        _describe(each, entry.weight, seen) for each, entry in zip(records, contents.sources, strict=True)
    ]
    seed = derive_seed(job.seed, "replay", seen.learnt.generation)
    chosen = choose_records(sources, job.training.replay or 0, seed)

    kind, entries = workspace.create_kind(contents, contents.kind), []
    for entry, each, is_chosen in zip(contents.sources, records, chosen, strict=True):
        entry = structs.replace(entry, train=each.regroup(is_chosen, contents.capacity))
        entry.tokens, entry.trained_tokens = kind.token_counts(entry)
        entries.append(entry)
    _warn_of_repeats(entries)
    new = sum(int(source.is_new.sum()) for source in sources)
    replayed, old = sum(int(mask.sum()) for mask in chosen) - new, sum(map(len, chosen)) - new
    # The fewer of the old records a night has, the more it overrates the new ones.
    share = job.training.update_share or ((1 + replayed / old) / 2 if old else 1.0)
    choice = Choice(prepared.stem, start, new, replayed, share)
    return publish_variant(prepared, structs.replace(contents, sources=entries, choice=choice))


def _describe(records: GroupRecords, weight: float | None, seen: Seen) -> ReplaySource:
    entries = seen.learnt.look_up(records.identities)
    age, wait = (seen.learnt.generation + 1 - entries[key].astype(np.int64) for key in ("first", "last"))
    return ReplaySource(weight, records.tokens, seen.is_new(records.identities), age, wait)


def _warn_of_repeats(entries: list[SourceEntry]) -> None:
    sizes = {
        entry.name: sum(group.tokens for group in entry.train) / entry.weight
        for entry in entries
        if entry.weight and entry.train
    }
    for name, size in sizes.items():
        if (repeats := max(sizes.values()) / size) > _MAX_REPEATS:
            log.warning(
                f"{name}: to keep its `weight`, its records of this night are each trained {repeats:.0f} "
                "times in an epoch. A higher `train.replay` would give it more of them."
            )
