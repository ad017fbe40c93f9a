"""The result of `headrace erase`, which `--json` prints."""

from contextlib import suppress
from typing import TypedDict

from headrace.erasure.owners import find_owners
from headrace.erasure.search import Findings
from headrace.erasure.stored import SourceHit
from headrace.errors import CorruptFileError, JobError
from headrace.manifest import manifest_path
from headrace.runs.ancestry import iter_lineage
from headrace.runs.erasures import read_erasures
from headrace.runs.exports import read_exports
from headrace.runs.history import History
from headrace.runs.records import list_identities
from headrace.runs.seen import find_seen
from headrace.shards.topics import concat_keys, hex_to_keys


class ErasedRecord(TypedDict):
    source: str
    record: str
    """Its origin, such as `data.jsonl:12`."""
    present: bool
    """Whether its source still holds it. Otherwise `record` is where it last was."""
    excerpt: str


class EraseResult(TypedDict):
    """What was found, and with `--yes` what was done."""

    records: list[ErasedRecord]
    runs: list[str]
    """The job's runs that have learnt from the records."""
    current: str | None
    """The run whose model is current."""
    exports: dict[str, str]
    """By name, the exports that may hold such a model, and where they put their last."""
    exported_runs: list[str]
    """The runs whose models have been current, and cannot be shown not to have learnt from the records."""
    unmatched: list[str]
    """The values of `--match` that no record has."""
    jobs: list[str]
    """The other jobs of the store that hold the records, or a model that has learnt from them."""
    unreadable: dict[str, str]
    """By source, why it could not be searched."""
    lost_records: int
    """How many records the current model has seen whose text is gone, so that they were not searched."""
    erased: bool
    receipt: str | None
    deleted_runs: list[str]
    deployments: list[str]
    """The copies of the job's files that were deleted, so that the job must be deployed again."""
    artifacts: int | None
    """How many Prefect artifacts were deleted, or None if no server was asked."""
    remaining: list[str]
    """The files of the store that still spell the text."""


def describe_findings(history: History, findings: Findings, learners: dict[str, set[str]]) -> EraseResult:
    """Return the result of a search that has changed nothing."""
    own = history.folder.name
    order = {record.run: number for number, record in enumerate(history.runs())}
    runs = sorted(
        (run for run, jobs in learners.items() if own in jobs), key=lambda run: order.get(run, len(order))
    )
    exported = _list_exported(history, runs) if findings.hashes else []
    return {
        "records": [
            *(_describe(each, is_present=True) for each in findings.present),
            *(_describe(each, is_present=False) for each in findings.past),
        ],
        "runs": runs,
        "current": history.current,
        "exports": {name: each.path for name, each in read_exports(history).items() if exported},
        "exported_runs": exported,
        "unmatched": findings.unmatched,
        "jobs": sorted(set().union(*findings.holders.values(), *learners.values()) - {own}),
        "unreadable": findings.unreadable,
        "lost_records": 0 if history.current in runs else _count_lost(history),
        "erased": False,
        "receipt": None,
        "deleted_runs": [],
        "deployments": [],
        "artifacts": None,
        "remaining": [],
    }


def _describe(found: SourceHit, *, is_present: bool) -> ErasedRecord:
    return {
        "source": found.source,
        "record": found.hit.record,
        "present": is_present,
        "excerpt": found.hit.excerpt,
    }


def _list_exported(history: History, learners: list[str]) -> list[str]:
    """Return the promoted runs that have learnt, and those that are gone and have no clean descendant."""
    promoted = list(dict.fromkeys(promotion.run for promotion in history.promotions()))
    clean = [run for run in promoted if run not in learners and history.model(run).exists()]
    cleared = {ancestor for run in clean for ancestor in iter_lineage(history, run)}
    return [run for run in promoted if run not in cleared]


def _count_lost(history: History) -> int:
    store, current = history.store, history.current
    kept = [hex_to_keys(erasure.blocked) for erasure in read_erasures(history)]
    for name, jobs in find_owners(store).items():
        with suppress(JobError, CorruptFileError):
            kept += [list_identities(manifest_path(store, name))] if history.folder.name in jobs else []
    return find_seen(store, current).count_vanished(concat_keys(kept)) if current else 0
