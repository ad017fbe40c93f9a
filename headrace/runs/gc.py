"""`headrace gc`: frees what no kept run needs.

An object is needed if its name occurs in a needed file. That asks nothing of plugins, and errs to keep.
A command touches all that it uses, and nothing is freed that was touched since a running command began.
"""

import json
import math
import re
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from headrace.errors import BusyError
from headrace.manifest import drops_file
from headrace.runs.history import History
from headrace.runs.run import Run
from headrace.store import Store
from headrace.store.paths import StorePath, hold_lock, modified_time, remove_folder
from headrace.store.remote.url import Url

_VECTOR_DAYS = 30
_HEX = bytes(byte in b"0123456789abcdef" for byte in range(256))
_NAME, _RUN = b"\1" * 32, re.compile(b"\1+")


@dataclass
class Freed:
    files: Counter[str] = field(default_factory=Counter)
    size: Counter[str] = field(default_factory=Counter)
    runs: list[str] = field(default_factory=list)


def collect_garbage(store: Store, keep: int, *, dry: bool) -> Freed:
    with hold_lock(store.root / "gc.lock", if_busy="Another `headrace gc` is at work on this store."):
        return _Sweep(store, dry).run(keep)


class _Sweep:
    def __init__(self, store: Store, dry: bool) -> None:
        self._store, self._root, self._dry, self._freed = store, store.root, dry, Freed()
        self._since = store.in_use_since()
        self._histories = [History(store, folder) for folder in self._root.glob("jobs/*/")]

    def run(self, keep: int) -> Freed:
        for left in (
            () if self._dry else list(self._store.local.rglob(".*.trash"))
        ):  # from a gc that was killed
            _remove(left)
        preparations = [each for history in self._histories if (each := history.preparation())]
        roots = [history.folder / "prepared.json" for history in self._histories]
        for run in self._kept_runs(keep):
            roots += [run / "run.json", *run.glob("rounds/*.json")]
        for pending in self._root.glob("runs/pending/*.json"):
            with suppress(FileNotFoundError):
                gone = json.loads(pending.read_bytes())["run"] in self._freed.runs
                roots += [] if gone and self._free("runs", pending) else [pending]
        named = {name for path in roots for name in _names_in(path)}
        named |= {each.manifest for history in self._histories for each in history.runs()[-keep:]}

        for manifest in self._root.glob("manifests/*.json"):
            if manifest.stem in named or not self._free("manifests", manifest):
                roots.append(manifest)
                named.add(manifest.stem)
            else:
                self._free("manifests", drops_file(manifest))
        for folder in self._root.glob("evaluations/*"):
            if named.isdisjoint(_names_in(folder / "metrics.json")):
                self._free("evaluations", folder)
        # A job's last preparation has used the downloads that it needs.
        local = self._store.local
        last_used = min([self._since, *(each.began for each in preparations)])
        for folder in (*local.glob("downloads/*/"), *local.glob("unpacked/*/")):
            self._free("downloads", folder, last_used)
        segments = []
        for folder in self._root.glob("vectors/*"):
            if not self._free("vectors", folder, min(self._since, time.time() - _VECTOR_DAYS * 86400)):
                segments += [path.name for path in folder.glob("*")]
        self._objects(roots, segments)
        for marker in (*local.glob("active/*"), *local.glob("scratch/*")):
            self._free("leftovers", marker)
        return self._freed

    def _kept_runs(self, keep: int) -> list[StorePath]:
        """The current and the newest of each job, those that they started from, and those that may go on."""
        wanted, finished = set[str | None](), set[str]()
        for history in self._histories:
            runs = history.runs()
            wanted |= {history.current, history.previous(), *(each.run for each in runs[-keep:])}
            finished |= {each.run for each in runs}
        records = {
            path.parent: Run(path.parent, {}).recorded() for path in self._root.glob("runs/*/run.json")
        }
        for run, record in records.items():
            later = History.of(self._store, record["job"]).runs()[-1:]
            if run.name not in finished and not any(each.time.timestamp() > _touched(run) for each in later):
                wanted.add(run.name)
        wanted |= {
            r.get(key)
            for run, r in records.items()
            if run.name in wanted
            for key in ("started_from", "base_run")
        }

        for run in records:
            spent = (run / "model").exists() and any(run.glob("checkpoints/*"))
            if run.name not in wanted or spent:
                # In an object store nothing else runs, and the lease would be a file of the run.
                lock = (
                    nullcontext()
                    if self._store.remote
                    else hold_lock(run / "lock", if_busy="It is in training.")
                )
                with suppress(BusyError), lock:
                    if run.name not in wanted and self._free("runs", run):
                        self._freed.runs.append(run.name)
                    elif spent:
                        self._free("checkpoints", run / "checkpoints")
        return [run for run in records if run.name not in self._freed.runs]

    def _objects(self, roots: Iterable[StorePath], segments: list[str]) -> None:
        unneeded = {path.name: path for path in self._root.glob("objects/*/*")}
        fresh = [name for name, path in unneeded.items() if _touched_since(path, self._since)]
        waiting = [*roots, *(unneeded.pop(name) for name in fresh)]
        for name in segments:
            unneeded.pop(name, None)
        while waiting:
            waiting += [unneeded.pop(name) for name in _names_in(waiting.pop()) if name in unneeded]
        gone = {name for name, path in unneeded.items() if self._free("objects", path)}
        for memo in self._root.glob("memo/*/*"):
            if not gone.isdisjoint(_names_in(memo)):
                self._free("memo", memo)

    def _free(self, what: str, path: StorePath, since: float | None = None) -> bool:
        since = self._since if since is None else since
        if _touched_since(path, since):
            return False
        sizes = (
            _free_on_disk(path, since, self._dry) if isinstance(path, Path) else _free_remote(path, self._dry)
        )
        if sizes is not None:
            self._freed.files[what] += len(sizes)
            self._freed.size[what] += sum(sizes)
        return sizes is not None


def _free_on_disk(path: Path, since: float, dry: bool) -> list[int] | None:
    """It is moved away and then looked at again, so a command that touches it meanwhile keeps it."""
    if not path.exists():
        return None
    sizes = [
        each.lstat().st_size for each in (path.rglob("*") if path.is_dir() else [path]) if not each.is_dir()
    ]
    if not dry:
        trash = path.with_name(f".{uuid.uuid4().hex}.trash")  # beside it, since the disk may be full
        if _touched_since(path.rename(trash), since):
            with suppress(OSError):  # it has been made again
                trash.rename(path)
            return None
        _remove(trash)
    return sizes


def _free_remote(path: Url, dry: bool) -> list[int] | None:
    info = path.info()
    single = info.get("type") == "file"
    sizes = [each["size"] for each in ([info] if single else path.files().values())]
    if not dry:
        path.unlink() if single else remove_folder(path)
    return sizes or None


def _touched_since(path: StorePath, since: float) -> bool:
    return math.isfinite(since) and _touched(path) >= since


def _remove(path: Path) -> None:
    (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def _touched(path: StorePath) -> float:
    try:
        return modified_time(path)
    except FileNotFoundError:
        return float("inf")


def _names_in(path: StorePath) -> Iterator[str]:
    """Every run of 32 hexadecimal digits."""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
        marks, end = data.translate(_HEX), 0
        while (start := marks.find(_NAME, end)) >= 0 and (run := _RUN.match(marks, start)):
            end, text = run.end(), data[start : run.end()].decode()
            yield from (text[place : place + 32] for place in range(len(text) - 31))
