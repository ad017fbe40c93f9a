"""The `suspects` task: scores the records that are new to a model, and ranks the probably wrong ones."""

from collections.abc import Iterator

import numpy as np
from msgspec import UNSET, structs

from headrace.errors import JobError
from headrace.evaluation.scoring import evaluate_cached
from headrace.evaluation.suspects import Inquiry
from headrace.manifest import manifest_path, publish_variant, read_manifest
from headrace.orchestration.task import job_name, task
from headrace.runs.ancestry import iter_lineage
from headrace.runs.erasures import find_marked
from headrace.runs.history import history_of
from headrace.runs.records import list_identities
from headrace.runs.run import read_run_file
from headrace.runs.seen import NOTHING_SEEN, count_new_records, find_seen
from headrace.runs.suspects import Suspects, load_suspects
from headrace.shards.subset import GroupRecords
from headrace.shards.topics import Keys, concat_keys
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


@task("suspects", subject=job_name)
def suspects(
    workspace: Workspace,
    prepared: StorePath,
    judge: str | None,
    num_explained: int,
    max_records: int | None = None,
) -> Suspects:
    """Rank the records that are new to the model of the run `judge`, or with None all, by the base model.

    With `max_records`, at most so many are scored, and conflicts count only if they involve one.
    """
    store, contents = read_manifest(prepared)
    records = [
        (GroupRecords.read(store, source.train), GroupRecords.read(store, source.held_out))
        for source in contents.sources
    ]
    train, held_out = (
        concat_keys([each.identities for each in split]) for split in zip(*records, strict=True)
    )
    new = _find_new(workspace, judge, train, held_out)[:max_records]  # they are hashes, so this is at random
    sources = [
        structs.replace(
            source,
            train=[],
            held_out=[
                group
                for each in splits
                for group in each.regroup(np.isin(each.identities, new), contents.capacity)
            ],
        )
        for source, splits in zip(contents.sources, records, strict=True)
    ]
    manifest = publish_variant(
        prepared, structs.replace(contents, sources=sources, validation=UNSET), is_trained=False
    )
    model = judge and str(history_of(workspace).model(judge))
    found = load_suspects(
        evaluate_cached(
            workspace, manifest, model, Inquiry(prepared.stem, judge, num_explained, max_records is None)
        )
    )
    assert found is not None
    return found


def iter_judges(workspace: Workspace, prepared: StorePath) -> Iterator[str]:
    """Yield the runs whose models have been current and can judge, newest first."""
    history = history_of(workspace)
    runs = dict.fromkeys([*iter_lineage(history, history.current), *reversed(history.promoted())])
    return (run for run in runs if can_judge(workspace, prepared, run))


def can_judge(workspace: Workspace, prepared: StorePath, run: str) -> bool:
    """Return whether a run's model is at hand and not marked, and has some training record to learn."""
    history = history_of(workspace)
    is_usable = history.model(run).exists() and run not in find_marked(history)
    return is_usable and count_new_records(workspace.store, prepared, run) > 0


def _find_new(workspace: Workspace, judge: str | None, train: Keys, held_out: Keys) -> Keys:
    """Return, sorted, the records that a model has not seen. Held-out ones must have come after its run."""
    seen = find_seen(workspace.store, judge) if judge else NOTHING_SEEN
    if run_file := judge and read_run_file(history_of(workspace).model(judge).parent):
        try:
            held_out = np.setdiff1d(
                held_out, list_identities(manifest_path(workspace.store, run_file["manifest"]))
            )
        except JobError:  # an erasure has removed the manifest
            held_out = held_out[:0]
    identities = np.union1d(train, held_out)
    return identities[seen.is_new(identities)]
