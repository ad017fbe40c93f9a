"""Delivery: one `export` for each entry of the job's `export` that does not have the current model yet."""

import logging
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial

from msgspec import structs

from headrace.errors import JobError
from headrace.evaluation.examples import load_examples
from headrace.flows.prepare import prepare_data
from headrace.job.exports import JobExport
from headrace.job.interpolation import reveal
from headrace.manifest import examples_path, manifest_path, read_manifest
from headrace.parallel.time_limit import as_time_limit_error
from headrace.plugin.exporter import Exported, HeldOut, HeldOutPrompt, Release
from headrace.reports.results import ExportFigures
from headrace.runs.erasures import find_marked
from headrace.runs.exports import ExportRecord, read_exports, save_exports
from headrace.runs.history import History, history_of
from headrace.runs.model_files import verify_model
from headrace.runs.precision import find_precision
from headrace.runs.run import read_run_file
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, ensure_local_folder, hold_lock, to_store_path, write_link
from headrace.strings.references import conceal
from headrace.strings.urls import strip_passwords
from headrace.tasks.export import export
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_MAX_PROMPTS = 200


def check_exports(workspace: Workspace, manifest: StorePath) -> None:
    """Raise `JobError` if an export of a model that is trained on this manifest is bound to fail."""
    job = workspace.job
    for index, entry in enumerate(job.exports):
        job.check_references(in_export=index)
        try:
            entry.ref.create().check(job)
        except JobError as error:
            raise JobError(f"export: {entry.name}: {error}") from None
        if entry.ref.plugin.converts and not read_manifest(manifest)[1].groups("held_out"):
            raise JobError(
                f"export: {entry.name}: it is checked on held-out data, and there is none. Raise `holdout`, "
                "or add a `role: eval` source."
            )


def export_job(workspace: Workspace, *, repeat: bool = False) -> list[ExportFigures]:
    """Bring each export up to the current model, or with `repeat` run it in any case.

    One that fails has an `error`, and is still due the next time. The others go on.
    """
    history = history_of(workspace)
    if not (workspace.job.exports and history.current):
        return []
    # The current model is read under the lock, so after a rollback the last to export has the right one.
    with hold_lock(history.folder / "export.lock"):
        run = history.current
        assert run is not None
        promotion = [each.time for each in history.promotions() if each.run == run][-1:]
        load_release = cache(partial(_load_release, workspace, run))
        names = {entry.name for entry in workspace.job.exports}
        records = {name: record for name, record in read_exports(history).items() if name in names}
        earlier: dict[str, Exported] = {}
        results = []
        for entry in workspace.job.exports:
            key = digest_value(entry.ref.cache_key, run, promotion, earlier)
            record, error = records.get(entry.name), None
            is_due = repeat or record is None or record.key != key
            try:
                if is_due and run in find_marked(history):
                    raise JobError("The current model has learnt from erased records, so it is sent nowhere.")
                if record and is_due:  # after a kill, or a failure halfway, it must not count as done
                    records[entry.name] = structs.replace(record, key="")
                    save_exports(history, records)
                if is_due or record is None:
                    with as_time_limit_error():  # the model is current, so the run has not failed
                        exported = export(workspace, entry, replace(load_release(), exports=dict(earlier)))
                    record = records[entry.name] = _record(history, entry, run, key, exported)
                    save_exports(history, records)
                if entry.ref.plugin.holds_model:
                    earlier[entry.name] = Exported(reveal(record.path), record.agreement, record.folder)
            except Exception as caught:
                error = strip_passwords(conceal(str(caught) or repr(caught)))
                log.warning("The export %s has failed, and the next run tries again: %s", entry.name, error)
            results.append(_describe(entry, run, None if error else record, error, is_new=is_due))
    return results


def _record(history: History, entry: JobExport, run: str, key: str, exported: Exported) -> ExportRecord:
    """Point the job's link at a converted model, and return the record of the export."""
    if exported.folder:
        target = f"../../../runs/{run}/exports/{to_store_path(exported.folder).name}"
        write_link(history.folder / "exports" / entry.name, target)
    return ExportRecord(run, key, conceal(exported.path), exported.agreement, exported.folder)


def _describe(
    entry: JobExport, run: str, exported: ExportRecord | None, error: str | None, *, is_new: bool
) -> ExportFigures:
    return {
        "name": entry.name,
        "use": entry.ref.name,
        "run": run,
        "path": exported.path if exported else None,
        "agreement": exported.agreement if exported else None,
        "new": is_new and exported is not None,
        "error": error,
    }


def _load_release(workspace: Workspace, run: str) -> Release:
    job, history = workspace.job, history_of(workspace)
    model, record = history.model(run), history.record(run)
    verify_model(model)
    run_file = read_run_file(model.parent)
    metrics = record.metrics["after"] if record else {}
    times = [promotion.time for promotion in history.promotions() if promotion.run == run]
    return Release(
        job=job.name,
        folder=job.folder,
        run=run,
        model=ensure_local_folder(model),
        location=str(model),
        time=times[-1] if times else record.time if record else datetime.now(UTC),
        metrics={name: value for name, value in metrics.items() if isinstance(value, float)},
        exports={},
        is_continued=bool(run_file and run_file["started_from"]),
        conversions=model.with_name("exports"),
        load_held_out=cache(partial(_load_held_out, workspace, run)),
    )


def _load_held_out(workspace: Workspace, run: str) -> HeldOut:
    job = workspace.job
    manifest = _find_manifest(workspace, run)
    prompts = []
    if job.needs_examples:
        examples = load_examples(workspace, manifest, from_records=True)
        # Evenly spaced, so that all sources have some.
        chosen = examples.examples[:: max(-(-len(examples.examples) // _MAX_PROMPTS), 1)]
        prompts = [HeldOutPrompt(each.prompt_ids, examples.kind.build_request(each)) for each in chosen]
    run_file = read_run_file(history_of(workspace).model(run).parent)
    precision = (run_file and run_file.get("precision")) or find_precision(workspace)
    training = job.training.model_copy(update={"precision": precision})
    return HeldOut(*read_manifest(manifest), prompts, training, job.execution.device)


def _find_manifest(workspace: Workspace, run: str) -> StorePath:
    """Return the run's own manifest if it has prompts, as it does unless `export` was added since."""
    history = history_of(workspace)
    record, preparation = history.record(run), history.preparation()
    for name in filter(
        None, (record.manifest if record else None, preparation.manifest if preparation else None)
    ):
        path = manifest_path(workspace.store, name)
        if path.exists() and (examples_path(path).exists() or not workspace.job.needs_examples):
            return path
    return prepare_data(workspace).manifest
