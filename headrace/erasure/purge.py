"""Removes the files that hold erased records, or may quote them.

Nothing here edits a shard or looks inside a cache. The manifests that held the records are deleted, and then
every object that nothing else refers to. So it also reaches what a plugin has stored, in any format.
"""

import posixpath
import re
from collections.abc import Collection

from headrace.erasure.marked import has_tables
from headrace.erasure.owners import find_owners, iter_runs
from headrace.erasure.replaced import remove_evaluations, remove_replaced, remove_replies
from headrace.erasure.scanning import Query
from headrace.job.carried import iter_copies, remove_copy
from headrace.manifest import list_companions, manifest_path, raw_path
from headrace.reports.results import remove_train_result
from headrace.runs.erasures import find_marked
from headrace.runs.history import History
from headrace.runs.sampled import SampledRounds
from headrace.runs.suspects import SUSPECTS_FILE
from headrace.runs.unfinished import iter_markers
from headrace.scores import strip_quotes
from headrace.store.paths import remove_folder, sorted_glob, write_file
from headrace.workspace import Workspace

_QUOTING_SECTION = re.compile(
    rb"(?:<h2>(?:Queries|Replies|Sampled replies|Suspect records)</h2>"
    rb"|<h3>(?:Commonest confusions|Dropped: |Samples, with))"
    rb".*?(?=<h2>)",
    re.DOTALL,
)
"""The sections of a report, of any release, that quote records or replies. A quote itself has no tags."""
_IN_PLACE_OF_QUOTES = (
    b'<p class="faint">An erasure has removed the records and replies that stood here.</p>\n'
)


def remove_carried(workspace: Workspace, files: Collection[str], query: Query) -> list[str]:
    """Delete the copies of the job's folder that have one of these files or the text. Return their names."""
    root, removed = workspace.store.root, []
    paths = [f"{posixpath.normpath(file)}/" for file in files]  # an archive's files are named under it
    for name, contents in iter_copies(root, workspace.job.folder):
        has_file = any(path.startswith(f"{member}/") for member in contents for path in paths)
        if has_file or any(query.find_texts(data.decode(errors="replace")) for data in contents.values()):
            remove_copy(root, name)
            removed.append(name)
    return removed


def remove_holders(history: History, holders: Collection[str]) -> list[str]:
    """Delete the marked runs, the manifests that held the records, and all quotes. Return the runs' ids.

    A manifest that names no raw parts goes too, since it cannot be shown to lack them. The objects stay until
    the caller collects the garbage. What another job needs is left to it.
    """
    store, own = history.store, history.folder.name
    manifests = {
        name
        for name, jobs in find_owners(store).items()
        if jobs == {own} and (name in holders or not raw_path(manifest_path(store, name)).exists())
    }
    if has_tables(store, manifests):  # a text can be recovered from its vector
        for folder in sorted_glob(store.root, "vectors/*/"):
            remove_folder(folder)
    marked = find_marked(history)
    for path, marker in iter_markers(store):
        if marker["run"] in marked or marker["manifest"] in manifests:
            path.unlink(missing_ok=True)
    (history.folder / "prepared.json").unlink(missing_ok=True)  # it keeps the steps' caches
    remove_evaluations(
        store,
        lambda model, manifest: (
            manifest in manifests or any(name in model for name in (*marked, str(history.link)))
        ),
    )
    remove_replies(store)
    remove_quotes(history)
    for name in manifests:
        for path in (*list_companions(manifest_path(store, name)), manifest_path(store, name)):
            path.unlink(missing_ok=True)
    return remove_replaced(history)


def remove_quotes(history: History) -> None:
    """Strip every run of the job, since even a clean one may have been compared with a marked model."""
    store = history.store
    folders = [history.model(run).parent for run, jobs, _ in iter_runs(store) if history.folder.name in jobs]
    for folder in folders:
        for name in ("changes.json", SUSPECTS_FILE):
            (folder / name).unlink(missing_ok=True)
        SampledRounds(folder).forget_texts()
        if (folder / "evaluations").is_dir():
            remove_folder(folder / "evaluations")
    for report in (
        *(folder / "report.html" for folder in folders),
        *sorted_glob(history.folder, "reports/*.html"),
    ):
        if report.exists() and _QUOTING_SECTION.search(page := report.read_bytes()):
            write_file(report, _QUOTING_SECTION.sub(_IN_PLACE_OF_QUOTES, page))
    for record in history.runs():
        before, after = (strip_quotes(record.metrics[phase]) for phase in ("before", "after"))
        if (before, after) != (record.metrics["before"], record.metrics["after"]):
            record.metrics = {"before": before, "after": after}
            history.save_run(record)
    remove_train_result(history)
