"""Data alarms: warnings when a source moves far from its earlier nights."""

import logging
from datetime import UTC, datetime
from statistics import median

import msgspec
import numpy as np
from msgspec import Struct

from headrace.errors import CorruptFileError, DamagedFileError, JobError
from headrace.manifest import SourceEntry, manifest_path, read_manifest
from headrace.runs.expectations import check_expectations, check_freshness
from headrace.runs.history import History, history_of
from headrace.runs.records import read_identities
from headrace.shards.unread import split_notes
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_MAX_NIGHTS = 7
_MIN_SIZE_RATIO = 0.75
_MAX_SIZE_RATIO = 3
_MAX_DROP_RISE = 0.1
_MAX_DROP_RISE_OF_ADDED = 0.2
"""In a large source, a bad night barely moves the whole. So the added records are also judged alone."""
_MAX_LENGTH_RATIO = 1.5
_MAX_KEYS_NAMED = 10
_MIN_RECORDS = 10
"""A change of fewer records than this is no alarm, whatever share of a small source it is."""


class _Night(Struct):
    """One state of a source. A preparation that finds the same state adds none."""

    digest: str
    time: datetime
    read: int
    dropped: dict[str, int]
    mean_tokens: float | None
    """Of the records in the training split, or for an `eval` source of those held out."""
    warnings: list[str]
    unread_keys: list[str] | None = None
    """None if they are not known."""

    @property
    def drop_rate(self) -> float:
        return sum(self.dropped.values()) / max(self.read, 1)


class _SourceLog(Struct):
    nights: list[_Night]
    """The latest ones, oldest first."""
    record_indexes: list[str]
    """Those of the last night, which tell whether a record is new."""
    last_new: datetime
    """When a preparation last found a record that the one before it had not."""


class _SourceLogs(Versioned):
    """The content of sources.json in a job's folder."""

    sources: dict[str, _SourceLog]


def watch_sources(workspace: Workspace, manifest: StorePath) -> list[str]:
    """Compare each source with its earlier nights, note tonight, and return the warnings, which are logged.

    Raise `JobError` if a source breaks its `expect`. A queue is left alone, since it changes by the minute.
    """
    history, now = history_of(workspace), datetime.now(UTC)
    logs = _read_logs(history) or _read_earlier_runs(workspace.store, history)
    entries = read_manifest(manifest)[1].sources
    watched = [pair for pair in zip(workspace.job.sources, entries, strict=True) if not pair[0].is_leased]
    logs = {entry.name: _add_night(workspace.store, logs.get(entry.name), entry, now) for _, entry in watched}
    write_file(history.folder / "sources.json", msgspec.json.encode(_SourceLogs(logs)))
    warnings = _list_standing(history, [source_log.nights[-1] for source_log in logs.values()])
    for warning in warnings:
        log.warning("%s", warning)

    check_expectations(workspace, manifest)
    check_freshness(workspace, {name: source_log.last_new for name, source_log in logs.items()})
    return warnings


def find_warnings(history: History, manifest: StorePath) -> list[str]:
    """Return the warnings that `watch_sources` gave for a manifest's data."""
    logs = _read_logs(history)
    nights = []
    for entry in read_manifest(manifest)[1].sources:
        known = logs[entry.name].nights if entry.name in logs else []
        nights += [night for night in known if night.digest == _digest(entry)][-1:]
    return _list_standing(history, nights)


def _list_standing(history: History, nights: list[_Night]) -> list[str]:
    """Return the warnings of some nights. One stands until its source changes or a model is promoted."""
    promotions = history.promotions()
    standing = [night for night in nights if not promotions or night.time > promotions[-1].time]
    return [warning for night in standing for warning in night.warnings]


def _read_logs(history: History) -> dict[str, _SourceLog]:
    path = history.folder / "sources.json"
    try:
        return read_versioned(path, _SourceLogs).sources
    except FileNotFoundError:
        return {}
    except DamagedFileError:
        log.warning("%s is damaged, so the sources are compared with the job's last runs.", path)
        return {}


def _read_earlier_runs(store: Store, history: History) -> dict[str, _SourceLog]:
    """Make the logs from the manifests of the last runs, for a job that has none, as after an upgrade."""
    logs: dict[str, _SourceLog] = {}
    for record in history.runs()[-_MAX_NIGHTS:]:
        try:
            entries = read_manifest(manifest_path(store, record.manifest))[1].sources
        except JobError:  # `gc` has freed it
            continue
        logs |= {entry.name: _add_night(store, logs.get(entry.name), entry, record.time) for entry in entries}
    for source_log in logs.values():
        last = source_log.nights[-1]
        last.unread_keys = last.unread_keys or None  # a manifest of release 0.1.0 lists none, whatever it had
    return logs


def _add_night(store: Store, old: _SourceLog | None, entry: SourceEntry, now: datetime) -> _SourceLog:
    account, indexes = entry.account, [shard.record_index for shard in entry.shards]
    if old and old.nights[-1].digest == _digest(entry):
        return old
    tokens, records = entry.tokens, account.kept
    if not records:
        tokens, records = sum(group.tokens for group in entry.held_out), account.held_out
    mean_tokens = tokens / records if records else None
    unread_keys = list(split_notes(account.notes)[1])
    night = _Night(_digest(entry), now, account.read, account.dropped, mean_tokens, [], unread_keys)
    if old is None:
        return _SourceLog([night], indexes, now)
    night.warnings = [f"{entry.name}: {alarm}." for alarm in _find_alarms(night, old.nights)]
    last_new = now if _has_new_records(store, old.record_indexes, indexes) else old.last_new
    return _SourceLog([*old.nights, night][-_MAX_NIGHTS:], indexes, last_new)


def _find_alarms(night: _Night, earlier: list[_Night]) -> list[str]:
    """Compare the size with the last night's, since data grows, and the rest with the median night's."""
    alarms, last = [], earlier[-1]
    added = night.read - last.read
    if (
        abs(added) >= _MIN_RECORDS
        and not _MIN_SIZE_RATIO * last.read <= night.read <= _MAX_SIZE_RATIO * last.read
    ):
        alarms.append(
            f"it has {'grown' if added > 0 else 'shrunk'} from {last.read:,} records to {night.read:,}"
        )

    usual_rate = median(each.drop_rate for each in earlier)
    new_drops = {reason: count - last.dropped.get(reason, 0) for reason, count in night.dropped.items()}
    num_new_drops = sum(night.dropped.values()) - sum(last.dropped.values())
    share = None
    if night.drop_rate > usual_rate + _MAX_DROP_RISE and num_new_drops > 0:
        share = f"{night.drop_rate:.0%} of its records"
    elif added > 0 and num_new_drops >= max(_MIN_RECORDS, (usual_rate + _MAX_DROP_RISE_OF_ADDED) * added):
        share = f"{num_new_drops:,} more records, with {added:,} added,"
    if share:
        reason = max(new_drops, key=new_drops.__getitem__)
        alarms.append(f"{share} are dropped, against {usual_rate:.0%} before, most of them as '{reason}'")

    if last.unread_keys is not None and (
        new_keys := sorted({*(night.unread_keys or ())} - {*last.unread_keys})
    ):
        more = f" and {len(new_keys) - _MAX_KEYS_NAMED:,} more" if len(new_keys) > _MAX_KEYS_NAMED else ""
        alarms.append(
            f"it has new keys that are not read: {', '.join(map(repr, new_keys[:_MAX_KEYS_NAMED]))}{more}"
        )

    lengths = [each.mean_tokens for each in earlier if each.mean_tokens]
    if lengths and night.mean_tokens:
        usual = median(lengths)
        if max(night.mean_tokens / usual, usual / night.mean_tokens) > _MAX_LENGTH_RATIO:
            alarms.append(
                f"its records have {night.mean_tokens:,.0f} tokens on average, against {usual:,.0f} before"
            )
    return alarms


def _has_new_records(store: Store, old_indexes: list[str], new_indexes: list[str]) -> bool:
    """Return whether the changed parts hold a record that those they replace did not."""
    old, new = set(old_indexes), set(new_indexes)
    try:
        added = np.setdiff1d(read_identities(store, new - old), read_identities(store, old - new))
    except CorruptFileError:  # `gc` has freed the old parts
        return True
    return bool(added.any())  # a record that was not parsed has the identity 0


def _digest(entry: SourceEntry) -> str:
    shards = [(shard.shard, shard.record_index) for shard in entry.shards]
    return digest_value(shards, entry.account.dropped, *split_notes(entry.account.notes)[1])
