"""`headrace init PATH...`: a first job file for some data. `headrace.cli.init` does the work."""

import json
import shlex
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, TextIO

from cyclopts import Parameter

from headrace.cli.flags import AsJson, Stdout, StoreLocation, Workers

if TYPE_CHECKING:
    from headrace.cli.init.write import InitResult


def init(
    *paths: Annotated[
        str, Parameter(name="PATH", required=True, help="A file, folder, glob, archive or URL.")
    ],
    out: Annotated[
        Path,
        Parameter(alias=("--output", "-o"), metavar="FILE", help="The job file to write. Default: job.yaml."),
    ] = Path("job.yaml"),
    kind: Annotated[
        str | None, Parameter(metavar="KIND", help="The kind of data. Default: what it looks like.")
    ] = None,
    model: Annotated[
        str | None, Parameter(metavar="M", help="A folder or hub name. Default: a small model for the kind.")
    ] = None,
    chat_template: Annotated[
        str | None,
        Parameter(metavar="FILE", help="The chat template. Default: the model's, if it shows all the data."),
    ] = None,
    as_json: AsJson = False,
    store: StoreLocation = None,
    workers: Workers = None,
    stdout: Stdout,
) -> None:
    """Write a job for the data, try it on the first parts, and print the job and what became of them."""
    from headrace.cli.init.write import InitOptions, write_job

    options = InitOptions(kind=kind, model=model, chat_template=chat_template, store=store, workers=workers)
    result = write_job(paths, out, options)
    if as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, out, stdout)


def _print_result(result: "InitResult", file: Path, stdout: TextIO) -> None:
    from headrace.cli.init.duration import format_duration
    from headrace.cli.summary import format_drops_and_notes
    from headrace.strings.escape import escape_control_chars

    records, seconds = result["records"], result["estimated_seconds"]
    job = shlex.quote(str(file))
    lines = [
        f"Wrote {file}:",
        "",
        indent(file.read_text("utf-8"), "  "),
        "Of {read:,} records, it trains on {kept:,} and holds out {held_out:,}.".format(**records),
        *format_drops_and_notes(result),
        *result["remarks"],
        "",
        *(f"  {key}: {reason}" for key, reason in result["reasons"].items()),
        *([f"A run should take roughly {format_duration(seconds)} on this machine."] if seconds else []),
        f"Next: headrace inspect {job}, and headrace run {job}",
    ]
    print(escape_control_chars("\n".join(lines)), file=stdout)
