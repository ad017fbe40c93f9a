"""`headrace init`: drafts a job from a survey of the data, and tries it on the data."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from headrace.cli.init.detect import Found, Survey
from headrace.cli.summary import Report
from headrace.errors import JobError
from headrace.flows.prepare import prepare_data
from headrace.job.build import build_job
from headrace.manifest import read_manifest
from headrace.parallel.pool import Pool, available_cores
from headrace.plugin import Remedy
from headrace.reports.results import prepare_result
from headrace.steps.select import PreparedData
from headrace.store import Store
from headrace.strings.escape import one_line_yaml
from headrace.strings.urls import scheme
from headrace.workspace import Workspace

_PARTS = 16
_UNBOUNDED = 1 << 18


@dataclass(frozen=True)
class InitOptions:
    kind: str | None
    model: str | None
    chat_template: str | None
    store: str | None
    workers: int | None


def init(paths: Sequence[str], file: Path, wishes: InitOptions) -> Report:
    """A job that fails on its data is written all the same, since an edit of it is the cure."""
    file = file.absolute()
    if file.exists():
        raise JobError(f"{file} exists. Remove it, or name another with --out.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"Cannot create {file.parent}: {error.strerror}.") from None
    store = Store.create(wishes.store or file.parent / ".headrace")
    with store.in_use(), closing(Pool(wishes.workers or available_cores())) as pool:
        survey = Survey(file.parent, store, wishes.kind)
        found = survey.sources([_from(file.parent, path) for path in paths])
        draft = _Draft(file, store, pool, _keys(found, survey, wishes, file.parent))
        draft.remarks += [f"Left out: {each}" for each in survey.unread]
        draft.remarks += [f"{each.name}: {each.guess.remark}" for each in found if each.guess.remark]
        draft.remarks += [
            f"{each.name}: by its name, it is scored and not trained on."
            for each in found
            if each.role == "eval"
        ]
        draft.workspace().resolve_model()  # a wrong name is no reason to write a job
        try:
            report = prepare_result(draft.fitted(found))
        except JobError as error:
            draft.write()
            raise JobError(f"{file} is written, but needs an edit before it works: {error}") from None
        draft.write()
    return {
        "job": str(file),
        "keys": draft.keys,
        "remarks": draft.remarks,
        "records": report["records"],
        "notes": report["notes"],
    }


def _keys(found: list[Found], survey: Survey, wishes: InitOptions, folder: Path) -> dict[str, Any]:
    if not found:
        causes = "".join(f"\n  {each}" for each in survey.unread[:10])
        raise JobError(f"No kind knows this data. Write a job whose `fields` name its keys.{causes}")
    main = max(found, key=lambda each: (each.kind == wishes.kind, each.guess.certainty, each.guess.demands))
    if wishes.kind not in (None, main.kind):
        raise JobError(
            f"--kind {wishes.kind}: no file has a layout of that kind. {main.name} is {main.kind}."
        )
    for other in found:
        if survey.kinds[other.kind].objective != survey.kinds[main.kind].objective:
            raise JobError(
                f"{main.name} is {main.kind} and {other.name} is {other.kind}, which one job cannot mix. "
                "Choose with --kind, or name fewer paths."
            )
    model = wishes.model or main.guess.model
    keys: dict[str, Any] = {
        "kind": main.kind,
        "model": _from(folder, model) if Path(model).exists() else model,
    }
    if wishes.chat_template:
        keys["chat_template"] = _from(folder, wishes.chat_template)
    sources = []
    for each in found:
        own = {"kind": each.kind} if each.kind != main.kind else {}
        own |= {"role": each.role} if each.role != "train" else {}
        source = {**each.place, **own, **each.guess.source}
        sources.append(source if len(source) > 1 else source["path"])
        keys |= each.guess.job
    return keys | {"sources": sources}


@dataclass
class _Draft:
    file: Path
    store: Store
    pool: Pool
    keys: dict[str, Any]
    remarks: list[str] = field(default_factory=list)

    def workspace(self) -> Workspace:
        return Workspace(build_job(self.keys, self.file, ()), self.store, self.pool)

    def fitted(self, found: list[Found]) -> PreparedData:
        cut = [number for number, each in enumerate(found) if each.guess.cuts]
        if cut:
            with _quiet():  # the last try gives the same warnings
                self._size_or_remedy(cut, next(filter(None, (each.guess.remedy for each in found)), None))
        prepared = prepare_data(self.workspace(), _PARTS)
        if prepared.incomplete is not None:
            self.remarks.append(f"Only the first {_PARTS} parts of each source were tried.")
        return prepared

    def write(self) -> None:
        sources = "".join(f"  - {one_line_yaml(each)}\n" for each in self.keys["sources"])
        keys = "".join(
            f"{name}: {one_line_yaml(value)}\n" for name, value in self.keys.items() if name != "sources"
        )
        try:
            self.file.write_text(f"{keys}sources:\n{sources}", "utf-8")
        except OSError as error:
            raise JobError(f"Cannot write {self.file}: {error.strerror}.") from None

    def _size_or_remedy(self, sources: list[int], remedy: Remedy | None) -> None:
        try:
            self._size(sources)
        except JobError as error:
            # An error that the remedy's key would cure names that key.
            if not remedy or remedy.key in self.keys or remedy.key not in str(error):
                raise
            path = self.file.with_name(remedy.file)
            if not path.exists():
                path.write_text(remedy.content, "utf-8")
            self.keys[remedy.key] = remedy.file
            self.remarks.append(remedy.remark)
            self._size(sources)

    def _size(self, sources: list[int]) -> None:
        """Tokenizes without a limit, and takes the least power of two that holds all, if the model can."""
        workspace = self.workspace()
        usual, context = workspace.recipes[workspace.job.kind]["seq_len"], workspace.base_model.context
        unbounded = {name: recipe | {"seq_len": _UNBOUNDED} for name, recipe in workspace.recipes.items()}
        workspace = Workspace(workspace.job, self.store, self.pool, unbounded)
        manifest = read_manifest(prepare_data(workspace, _PARTS).manifest)[1]
        kind = workspace.kind(manifest, manifest.kind)
        counts = [kind.lengths(manifest.sources[number]) for number in sources]
        longest = max(map(len, counts)) - 1
        # Some encoders count two positions that no token can take.
        limit = context - context % 8 if context else _UNBOUNDED
        self.keys["seq_len"] = seq_len = max(min(1 << (longest - 1).bit_length(), limit), usual)
        if longest > seq_len:
            longer, total = (
                int(np.concatenate([c[start:] for c in counts]).sum()) for start in (seq_len + 1, 0)
            )
            self.remarks.append(
                f"The model's context of {seq_len:,} tokens is too short for {longer:,} of {total:,} "
                f"{kind.unit}, which are cut or dropped. The longest has {longest:,} tokens."
            )


@contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _from(folder: Path, path: str) -> str:
    """A path from here, as a job in `folder` names it."""
    return (
        path
        if scheme(path) or os.path.isabs(path)
        else os.path.relpath(os.path.abspath(path), folder.resolve())
    )
