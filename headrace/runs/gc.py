"""Garbage collection for `headrace gc`: a mark and sweep that frees what no kept run needs.

1. Choose the runs to keep, and free the others.
2. Collect the roots: the files of the kept runs, each job's last preparation, and the manifests they name.
3. Mark every object whose digest occurs in a root or in a marked object. The search is over raw bytes, so it
   needs no help from plugins, and a false match only keeps too much.
4. Free the unmarked objects, and the cache entries that refer to them.

In a local store other commands may run meanwhile. A command touches every file that it uses, and nothing is
freed that has been touched since the oldest running command began. In an object store `gc` runs alone.
"""

import math
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field

from headrace.errors import BusyError
from headrace.manifest import list_companions
from headrace.runs.exports import read_exports
from headrace.runs.history import History
from headrace.runs.run import RunFile, list_run_folders, read_run_file
from headrace.runs.seen import SEEN_FILE, find_seen
from headrace.runs.unfinished import iter_markers
from headrace.store import Store
from headrace.store.freeing import empty_trash, free_path, is_touched_since, touch_time
from headrace.store.paths import StorePath, hold_lock

_MAX_IDLE_SECONDS = 30 * 86400
"""How long a cache of embeddings or of replies is kept after its last use."""

_DIGEST_CHARS = 32
_IS_HEX_TABLE = bytes(byte in b"0123456789abcdef" for byte in range(256))
"""For `bytes.translate`: maps a hexadecimal digit to 1, and any other byte to 0."""
_DIGEST_OF_ONES = b"\1" * _DIGEST_CHARS
_SPAN_OF_ONES = re.compile(b"\1+")


@dataclass
class GcResult:
    """What garbage collection has freed, or in a dry run would free."""

    files: Counter[str] = field(default_factory=Counter)
    """The number of files in each category, such as `objects` or `checkpoints`."""
    size: Counter[str] = field(default_factory=Counter)
    """The bytes in each category."""
    runs: list[str] = field(default_factory=list)
    """The ids of the runs."""


def collect_garbage(store: Store, keep: int | None, *, dry_run: bool) -> GcResult:
    """Free all that is unneeded in a store, keeping each job's `keep` newest runs, unless `dry_run`.

    With None it keeps every run, and frees only the caches that nothing refers to.
    """
    with hold_lock(store.root / "gc.lock", if_busy="Another `headrace gc` is at work on this store."):
        return _Collector(store, is_dry_run=dry_run).collect(keep)


class _Collector:
    """The state of one garbage collection."""

    def __init__(self, store: Store, *, is_dry_run: bool) -> None:
        self._store = store
        self._root = store.root
        self._is_dry_run = is_dry_run
        self._result = GcResult()
        self._cutoff = store.in_use_since()
        """Whatever was touched at or after this time may be in use. It is infinite in an object store."""
        self._histories = [History(store, folder) for folder in self._root.glob("jobs/*/")]

    def collect(self, keep: int | None) -> GcResult:
        local = self._store.local
        if not self._is_dry_run:
            empty_trash(local)
        roots = [history.folder / "prepared.json" for history in self._histories]
        for run in self._sweep_runs(keep) if keep else list_run_folders(self._store):
            roots += [run / "run.json", run / SEEN_FILE, *run.glob("rounds/*.json")]
        roots += self._sweep_unfinished_run_files()
        roots += self._sweep_manifests_and_evaluations(roots, keep or sys.maxsize)

        self._sweep_downloads()
        for folder in self._root.glob("replies/*"):
            self._free("replies", folder, min(self._cutoff, time.time() - _MAX_IDLE_SECONDS))
        vector_objects = self._sweep_vectors()
        self._sweep_objects(roots, vector_objects)
        for leftover in (*local.glob("active/*"), *local.glob("scratch/*")):
            self._free("leftovers", leftover)
        return self._result

    def _sweep_runs(self, keep: int) -> list[StorePath]:
        """Free the unneeded runs and the checkpoints of finished ones. Return the folders that remain."""
        run_files = {run: file for run in list_run_folders(self._store) if (file := read_run_file(run))}
        needed = self._find_needed_runs(run_files, keep)
        for run in run_files:  # a run of release 0.1.0 can learn its ancestors' records only while they exist
            is_unsaved = (run / "model").exists() and not (run / SEEN_FILE).exists()
            if run.name in needed and is_unsaved and not self._is_dry_run:
                find_seen(self._store, run.name)
        for run in run_files:
            is_needed = run.name in needed
            has_stale_checkpoints = (run / "model").exists() and any(run.glob("checkpoints/*"))
            if is_needed and not has_stale_checkpoints:
                continue
            with suppress(BusyError), self._lock_run(run):
                is_freed = False
                if not is_needed:
                    is_freed = self._free("runs", run)
                if is_freed:
                    self._result.runs.append(run.name)
                elif has_stale_checkpoints:
                    self._free("checkpoints", run / "checkpoints")
        return [run for run in run_files if run.name not in self._result.runs]

    def _find_needed_runs(self, run_files: dict[StorePath, RunFile], keep: int) -> set[str | None]:
        """Return the ids of the runs to keep.

        These are each job's current run, the one before that, their rivals, those of its last good
        conversions, and its `keep` newest; each unfinished run, unless its job has finished another since;
        and the runs that any of those started from.
        """
        needed: set[str | None] = set()
        finished: set[str] = set()
        for history in self._histories:
            records = history.runs()
            latest = {history.current, history.previous()}
            needed |= {*latest, *(record.run for record in records[-keep:])}
            needed |= {rival for record in records if record.run in latest for rival in record.rivals or ()}
            needed |= {export.run for export in read_exports(history).values() if export.folder}
            finished |= {record.run for record in records}
        for run, run_file in run_files.items():
            records = History.for_job(self._store, run_file["job"]).runs()
            if run.name not in finished:
                is_superseded = bool(records) and records[-1].time.timestamp() > touch_time(run)
                if not is_superseded:
                    needed.add(run.name)
        parents: set[str | None] = set()
        for run, run_file in run_files.items():
            if run.name in needed:
                parents |= {
                    run_file.get("started_from"),
                    run_file.get("base_run"),
                    run_file.get("reference_run"),
                }
        return needed | parents

    def _lock_run(self, run: StorePath) -> AbstractContextManager[object]:
        """Return a lock that raises `BusyError` if the run is in training."""
        if self._store.is_remote:  # nothing else is running, and the lease would be one of the run's files
            return nullcontext()
        return hold_lock(run / "lock", if_busy="It is in training.")

    def _sweep_unfinished_run_files(self) -> list[StorePath]:
        """Free the files in runs/pending whose run has been freed, and return the others."""
        remaining = []
        for path, marker in iter_markers(self._store):
            is_freed = False
            if marker["run"] in self._result.runs:
                is_freed = self._free("runs", path)
            if not is_freed:
                remaining.append(path)
        return remaining

    def _sweep_manifests_and_evaluations(self, roots: Iterable[StorePath], keep: int) -> list[StorePath]:
        """Free the manifests that no root or recent run names, with their evaluations. Return the others."""
        needed = {digest for path in roots for digest in _scan_digests(path)}
        needed |= {record.manifest for history in self._histories for record in history.runs()[-keep:]}
        manifests: list[StorePath] = list(self._root.glob("manifests/*.json"))
        # A manifest names that of its validation split, and the one that it has chosen its records from.
        needed |= {digest for path in manifests if path.stem in needed for digest in _scan_digests(path)}
        remaining = []
        for manifest in manifests:
            is_freed = False
            if manifest.stem not in needed:
                is_freed = self._free("manifests", manifest)
            if is_freed:
                for path in list_companions(manifest):
                    self._free("manifests", path)
            else:
                remaining += [manifest, *list_companions(manifest)[1:]]
                needed.add(manifest.stem)
        for folder in self._root.glob("evaluations/*"):
            if needed.isdisjoint(_scan_digests(folder / "metrics.json")):
                self._free("evaluations", folder)
        return remaining

    def _sweep_downloads(self) -> None:
        """Free the downloads and unpacked archives that no job's last preparation has read.

        What was fetched after the newest preparation began is kept, since it may be for one that has failed.
        """
        preparations = list(filter(None, (history.preparation() for history in self._histories)))
        needed = {name for preparation in preparations for name in preparation.downloads or ()}
        cutoff = min(
            self._cutoff, max((preparation.start_time for preparation in preparations), default=math.inf)
        )
        # Release 0.1.0 named none, but touched them while it prepared.
        periods = [
            (preparation.start_time, touch_time(history.folder / "prepared.json"))
            for history in self._histories
            if (preparation := history.preparation()) and preparation.downloads is None
        ]
        local = self._store.local
        for folder in (*local.glob("downloads/*/"), *local.glob("unpacked/*/")):
            if folder.name not in needed and not any(
                start <= touch_time(folder) <= end for start, end in periods
            ):
                self._free("downloads", folder, cutoff)

    def _sweep_vectors(self) -> list[str]:
        """Free the embedding caches that have long been idle. Return the objects that the others hold."""
        digests = []
        for folder in self._root.glob("vectors/*"):
            cutoff = min(self._cutoff, time.time() - _MAX_IDLE_SECONDS)
            is_freed = self._free("vectors", folder, cutoff)
            if not is_freed:
                digests += [path.name for path in folder.glob("*")]
        return digests

    def _sweep_objects(self, roots: Iterable[StorePath], vector_objects: list[str]) -> None:
        """Free the objects that cannot be reached from the roots, and the cache entries that name them.

        An object that is in use counts as a root. `vector_objects` are kept, but not searched for digests.
        """
        unmarked = {path.name: path for path in self._root.glob("objects/*/*")}
        in_use = [digest for digest, path in unmarked.items() if is_touched_since(path, self._cutoff)]
        to_scan = [*roots, *(unmarked.pop(digest) for digest in in_use)]
        for digest in vector_objects:
            unmarked.pop(digest, None)
        while to_scan:
            for digest in _scan_digests(to_scan.pop()):
                if digest in unmarked:
                    to_scan.append(unmarked.pop(digest))
        freed = set()
        for digest, path in unmarked.items():
            is_freed = self._free("objects", path)
            if is_freed:
                freed.add(digest)
        for cache_entry in self._root.glob("memo/*/*"):
            if not freed.isdisjoint(_scan_digests(cache_entry)):
                self._free("memo", cache_entry)

    def _free(self, category: str, path: StorePath, cutoff: float | None = None) -> bool:
        """Delete and count a path, unless it was touched since `cutoff`. Return whether it was freed."""
        if cutoff is None:
            cutoff = self._cutoff
        sizes = free_path(path, cutoff, is_dry_run=self._is_dry_run)
        if sizes is None:
            return False
        self._result.files[category] += len(sizes)
        self._result.size[category] += sum(sizes)
        return True


def _scan_digests(path: StorePath) -> Iterator[str]:
    """Yield every 32 consecutive hexadecimal digits in a file, including those that overlap."""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
        is_hex = data.translate(_IS_HEX_TABLE)
        end = 0
        while (start := is_hex.find(_DIGEST_OF_ONES, end)) >= 0 and (
            span := _SPAN_OF_ONES.match(is_hex, start)
        ):
            end = span.end()
            digits = data[start:end].decode()
            for offset in range(len(digits) - _DIGEST_CHARS + 1):
                yield digits[offset : offset + _DIGEST_CHARS]
