"""The second half of `headrace init`: turns the detected sources into a job file."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from headrace.cli.init.detect import DetectedSource, Detector
from headrace.cli.init.documents import DocumentDetector
from headrace.cli.init.draft import MAX_TRIAL_PARTS, JobDraft
from headrace.cli.init.personal_data import count_personal_data, suggest_redaction
from headrace.errors import JobError
from headrace.parallel.machine import available_cores
from headrace.parallel.pool import Pool
from headrace.reports.results import AccountFigures, prepare_result
from headrace.store import Store
from headrace.store.downloads import record_downloads
from headrace.store.paths import DEFAULT_STORE
from headrace.strings.urls import scheme

_MAX_SKIPPED_SHOWN = 10


@dataclass(frozen=True)
class InitOptions:
    """The flags of `headrace init`. Where one is None, `init` chooses."""

    kind: str | None
    model: str | None
    chat_template: str | None
    store: str | None
    workers: int | None


class InitResult(AccountFigures):
    """The result of `headrace init`. The counts are those of the parts that the job was tried on."""

    job: str
    """The absolute path of the job file."""
    keys: dict[str, Any]
    """The content of the job file."""
    remarks: list[str]
    """Sentences on what was guessed or left out, for the user to check."""
    reasons: dict[str, str]
    """Why a key has its value, by its dotted name."""
    estimated_seconds: int | None
    """Roughly how long a run takes on this machine, or None if the model's or the data's size is unknown."""
    personal_data: dict[str, int]
    """By type, the values that `redact` would replace, and under `records` how many records have one."""


def write_job(paths: Sequence[str], file: Path, options: InitOptions) -> InitResult:
    """Write a new job file for the data in `paths`, after trying it on the first parts of each source.

    A job that fails on its data is written before the `JobError` is raised, so that the user can edit it.
    """
    file = file.absolute()
    if file.exists():
        raise JobError(f"{file} exists. Remove it, or name another with --out.")
    folder = file.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"Cannot create {folder}: {error.strerror}.") from None
    store = Store.create(options.store or folder / DEFAULT_STORE)
    with (
        store.protect_from_gc(),
        closing(Pool(options.workers or available_cores())) as pool,
        TemporaryDirectory() as scratch,
        record_downloads() as downloads,
    ):
        detector = DocumentDetector(folder, store, options.kind)
        sources = detector.detect_sources([_relative_to(folder, path) for path in paths])
        keys = _choose_keys(sources, detector, options, folder)
        draft = JobDraft(
            file, store, pool, keys, detector.remarks + _list_remarks(sources, detector.skipped), store.root
        )
        draft.create_workspace().resolve_model()  # with a wrong model name, no job is written
        if personal_data := count_personal_data(draft.create_workspace(), MAX_TRIAL_PARTS):
            draft.remarks.append(suggest_redaction(personal_data))
            # The trial must not leave in the store what the filter is to keep out of it.
            draft.store, downloads.must_go = Store.create(scratch), True
        try:
            trial = prepare_result(draft.try_on_data(sources))
        except JobError as error:
            draft.write()
            raise JobError(
                f"{file} is written, but needs an edit before it works: {error}\nIt lacks the keys that "
                "`init` chooses from the data. To get them, mend that, remove the job and run `init` again."
            ) from None
        draft.write()
    return {
        "job": str(file),
        "keys": draft.keys,
        "remarks": draft.remarks,
        "reasons": draft.reasons,
        "estimated_seconds": None if draft.seconds is None else round(draft.seconds),
        "records": trial["records"],
        "notes": trial["notes"],
        "unread_keys": trial["unread_keys"],
        "personal_data": personal_data,
    }


def _choose_keys(
    sources: list[DetectedSource], detector: Detector, options: InitOptions, folder: Path
) -> dict[str, Any]:
    """Return the job's keys. The source with the best guess decides the kind and the default model."""
    if not sources:
        causes = "".join(f"\n  {message}" for message in detector.skipped[:_MAX_SKIPPED_SHOWN])
        raise JobError(f"No kind knows this data. Write a job whose `fields` name its keys.{causes}")
    main = max(
        sources,
        key=lambda source: (source.kind == options.kind, source.guess.certainty, source.guess.demands),
    )
    if options.kind not in (None, main.kind):
        raise JobError(
            f"--kind {options.kind}: no file has a layout of that kind. {main.name} is {main.kind}."
        )
    for other in sources:
        if detector.kinds[other.kind].objective != detector.kinds[main.kind].objective:
            raise JobError(
                f"{main.name} is {main.kind} and {other.name} is {other.kind}, which one job cannot mix. "
                "Choose with --kind, or name fewer paths."
            )
    model = options.model or main.guess.model
    keys: dict[str, Any] = {
        "kind": main.kind,
        "model": _relative_to(folder, model) if Path(model).exists() else model,
    }
    if options.chat_template:
        keys["chat_template"] = _relative_to(folder, options.chat_template)
    for source in sources:
        keys |= source.guess.job
    keys["sources"] = [_to_job_entry(source, main.kind) for source in sources]
    return keys


def _to_job_entry(source: DetectedSource, job_kind: str) -> object:
    """Return an entry of the job's `sources`: a mapping without the defaults, or else just the path."""
    entry = dict(source.location)
    if source.kind != job_kind:
        entry["kind"] = source.kind
    if source.role != "train":
        entry["role"] = source.role
    entry |= source.guess.source
    return entry if len(entry) > 1 else entry["path"]


def _list_remarks(sources: list[DetectedSource], skipped: list[str]) -> list[str]:
    remarks = [f"Left out: {message}" for message in skipped]
    remarks += [f"{source.name}: {source.guess.remark}" for source in sources if source.guess.remark]
    for source in sources:
        if source.role == "eval" and not source.guess.remark.endswith("not trained on."):
            remarks.append(f"{source.name}: by its name, it is scored and not trained on.")
    return remarks


def _relative_to(folder: Path, path: str) -> str:
    """Make a path relative to `folder` instead of the working directory, unless it is absolute or a URL."""
    if scheme(path) or os.path.isabs(path):
        return path
    return os.path.relpath(os.path.abspath(path), folder.resolve())
