"""`headrace erase JOB`: taking records out of the store, and out of the models that learnt them."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated, TextIO

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, REPEATED, JobFile, JobFlags, Stdout
from headrace.errors import JobError

if TYPE_CHECKING:
    from headrace.erasure.result import EraseResult
    from headrace.erasure.scanning import Query
    from headrace.workspace import Workspace

_MIN_MATCH_CHARS = 3
_MAX_LINES_SHOWN = 50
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
    else:
        _print_result(
            result, stdout, has_query=bool(match or record), is_confirmed=yes, is_redacted=is_redacted
        )


def _remove_artifacts(workspace: "Workspace", flags: JobFlags, query: "Query") -> int | None:
    if flags.direct:
        return None
    from headrace.orchestration.artifacts import remove_artifacts
    from headrace.orchestration.server import prefect_server

    with prefect_server():
        return remove_artifacts(workspace, query.find_text)


def _print_result(
    result: "EraseResult", stdout: TextIO, *, has_query: bool, is_confirmed: bool, is_redacted: bool
) -> None:
    from headrace.strings.escape import escape_control_chars

    records, is_done = result["records"], result["erased"]
    present = [f"{each['record']}: {each['excerpt']}" for each in records if each["present"]]
    past = [f"{each['record']}: {each['excerpt']}" for each in records if not each["present"]]
    runs = [f"{run}{' (current)' * (run == result['current'])}" for run in result["runs"]]
    lines = [
        *["No record matches."] * (has_query and not records),
        *[_REDACTED] * (has_query and is_redacted),
        *_list("In your sources, where you must delete them yourself:", present),
        *_list("No longer in the sources, but in the store:", past),
        *_list("Runs that have learnt from them:", runs),
        *["No model in the store has learnt from them."] * bool(records and not runs),
        *_list(
            "Exports that were given such a model:", [f"{n}: {path}" for n, path in result["exports"].items()]
        ),
        *_list("Other jobs of this store that hold them, each to be erased by itself:", result["jobs"]),
        *_list(
            "Sources that could not be searched:", [f"{n}: {why}" for n, why in result["unreadable"].items()]
        ),
        *_list(f"Files of the store that {'still ' * is_done}spell the text:", result["remaining"]),
    ]
    if lost := result["lost_records"]:
        lines.append(
            f"The current model has also seen {lost:,} records whose text is gone, so they were not "
            "searched. To search an old export, name it with --also."
        )
    if is_done:
        lines += _describe_erasure(result)
    elif not has_query:
        lines.append("This job has no erasure to finish. Name the records with --match or --record.")
    elif not is_confirmed and (records or result["remaining"]):
        lines.append("Nothing has been changed. Add --yes to erase them.")
    print(escape_control_chars("\n".join(lines)), file=stdout)


def _describe_erasure(result: "EraseResult") -> list[str]:
    lines = ["The records are blocked, and their text is removed from this job's part of the store."]
    if result["deleted_runs"]:
        lines.append(f"Deleted runs: {', '.join(result['deleted_runs'])}.")
    if result["current"] in result["runs"]:
        lines.append("The current model is marked. The next run replaces it, and then deletes it.")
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
