"""`headrace erase JOB`: taking records out of the store, and out of the models that learnt them."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, REPEATED, JobFile, JobFlags, Stdout
from headrace.errors import JobError

if TYPE_CHECKING:
    from headrace.erasure.result import EraseResult
    from headrace.erasure.scanning import Query
    from headrace.workspace import Workspace

_MIN_MATCH_CHARS = 3
_MAX_LINES_SHOWN = 50
_EDITED = "--record names a line as it is now. Only --match finds the earlier versions of an edited record."
_REDACTED = "A redacted value finds no record that has left the sources. --also searches an old export."


def erase(
    job: JobFile,
    /,
    *,
    match: Annotated[
        tuple[str, ...],
        REPEATED,
        Parameter(
            metavar="TEXT", help="Erase the records that have this text, in any case. Can be repeated."
        ),
    ] = (),
    record: Annotated[
        tuple[str, ...],
        REPEATED,
        Parameter(metavar="FILE[:LINE]", help="Erase this record, or all of a file. Can be repeated."),
    ] = (),
    also: Annotated[
        tuple[str, ...],
        REPEATED,
        Parameter(
            metavar="FILE", help="Search this old export too, and store nothing of it. Can be repeated."
        ),
    ] = (),
    yes: Annotated[bool, Parameter(help="Erase them. Without this, they are only listed.")] = False,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """List the matching records and the models that learnt from them, and with --yes erase them.

    It never changes a source. If it is killed, repeat it, or give --yes alone.
    """
    from headrace.erasure.search import Request
    from headrace.flows.erase import erase_job, search_job
    from headrace.strings.escape import escape_control_chars

    if not (match or record or (yes and not also)):
        raise JobError("Name the records with --match TEXT or --record FILE:LINE.")
    if any(len(text.strip()) < _MIN_MATCH_CHARS for text in match):
        raise JobError(f"--match needs at least {_MIN_MATCH_CHARS} characters.")
    with flags.open_workspace(job, protect_from_gc=False) as workspace:
        if yes:
            result = erase_job(
                workspace, Request(match, record, also), partial(_remove_artifacts, workspace, flags)
            )
        else:
            result = search_job(workspace, Request(match, record, also))
        is_redacted = bool(workspace.job.raw_filters)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
        return
    lines = _describe_findings(result) if match or record else []
    lines += [_REDACTED] * bool(match and is_redacted) + [_EDITED] * bool(record)
    if result["erased"]:
        lines += _describe_erasure(result)
    lines += _list(f"Files of the store that {'still ' * yes}spell the text:", result["remaining"])
    if not yes and (result["records"] or result["remaining"]):
        lines.append("Nothing has been changed. Add --yes to erase them.")
    idle = "This job has no erasure to finish. Name the records with --match or --record."
    print(escape_control_chars("\n".join(lines) or idle), file=stdout)


def _remove_artifacts(workspace: "Workspace", flags: JobFlags, query: "Query") -> int | None:
    if flags.direct:
        return None
    from headrace.orchestration.artifacts import remove_artifacts
    from headrace.orchestration.server import prefect_server

    with prefect_server():
        return remove_artifacts(workspace, query.find_texts)


def _describe_findings(result: "EraseResult") -> list[str]:
    records = result["records"]
    present, past = (
        [f"{each['record']}: {each['excerpt']}" for each in records if each["present"] == is_present]
        for is_present in (True, False)
    )
    runs = [f"{run}{' (current)' * (run == result['current'])}" for run in result["runs"]]
    exports = [f"{name}: its last is {path}" for name, path in result["exports"].items()]
    unreadable = [f"{name}: {cause}" for name, cause in result["unreadable"].items()]
    lines = [
        f"Matching records, with their copies: {len(records):,}." if records else "No record matches.",
        *_list("In your files, where you must delete them yourself:", present),
        *_list("No longer in the sources, but in the store:", past),
        *_list("No record has these texts:", result["unmatched"] if records else []),
        *_list("Runs that have learnt from them:", runs),
        *["No model in the store has learnt from them."] * bool(records and not runs),
        *_list(f"Exports from which to remove the models of {', '.join(result['exported_runs'])}:", exports),
        *_list("Other jobs of this store that hold them, or are built on such a model:", result["jobs"]),
        *_list("Sources that could not be searched:", unreadable),
    ]
    if lost := result["lost_records"]:
        lines.append(
            f"The store no longer has the text of {lost:,} of the records that the current model has seen. "
            "To search an old export for them, name it with --also."
        )
    return lines


def _describe_erasure(result: "EraseResult") -> list[str]:
    lines = ["The records are blocked, and their text is removed from this job's part of the store."]
    if result["deleted_runs"]:
        lines.append(f"Deleted runs: {', '.join(result['deleted_runs'])}.")
    if result["current"] in result["runs"]:
        lines.append(
            "The current model is marked. The next run replaces and deletes it, unless the new one is "
            "plainly worse."
        )
    if result["deployments"]:
        lines.append(
            "The copy of the files that a deployment carried is deleted. Deploy again once they are clean."
        )
    if result["artifacts"] is None:
        lines.append("Prefect was not asked. If this job has run there, run `headrace erase JOB --yes`.")
    else:
        lines.append(f"Prefect artifacts deleted: {result['artifacts']:,}.")
    return lines + [f"Receipt: {result['receipt']}"] * bool(result["receipt"])


def _list(heading: str, entries: list[str]) -> list[str]:
    more = [f"and {len(entries) - _MAX_LINES_SHOWN:,} more, which --json lists"] * (
        len(entries) > _MAX_LINES_SHOWN
    )
    return [heading, *(f"  {entry}" for entry in (*entries[:_MAX_LINES_SHOWN], *more))] if entries else []
