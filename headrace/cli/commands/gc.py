"""`headrace gc [JOB]`: garbage collection of a store."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TextIO, TypedDict

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, POSITIVE, JobFlags, Stdout
from headrace.errors import JobError

_MIB = 2**20


class GcResult(TypedDict):
    """The result of `headrace gc`: what was freed, or in a dry run would be."""

    dry_run: bool
    bytes: int
    files: int
    bytes_by_type: Counter[str]
    runs: list[str]


def gc(
    job: Annotated[
        str | None, Parameter(help="A job file, to find the store. Default: .headrace in this folder.")
    ] = None,
    /,
    *,
    keep: Annotated[int, POSITIVE, Parameter(help="The number of runs to keep of each job. Default: 3.")] = 3,
    dry_run: Annotated[bool, Parameter(help="Only say what would be freed.")] = False,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Free what no kept run needs. It covers every job of the store, not only the one that is named."""
    from headrace.job.file import load_job
    from headrace.runs.gc import collect_garbage
    from headrace.store import Store
    from headrace.store.paths import DEFAULT_STORE, to_store_path

    folder = load_job(job, flags.overrides).folder if job else Path.cwd()
    root = to_store_path(flags.store or folder / DEFAULT_STORE)
    if not (root / "objects").is_dir():
        raise JobError(f"{root} is not a store. Name a job, or the store with --store.")
    freed = collect_garbage(Store.at(root), keep, dry_run=dry_run)
    result: GcResult = {
        "dry_run": dry_run,
        "bytes": freed.size.total(),
        "files": freed.files.total(),
        "bytes_by_type": freed.size,
        "runs": freed.runs,
    }
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, freed.files, stdout)


def _print_result(result: GcResult, files_by_type: Mapping[str, int], stdout: TextIO) -> None:
    for file_type, size in result["bytes_by_type"].most_common():
        print(f"{size / _MIB:>12,.1f} MiB  {file_type} ({files_by_type[file_type]:,} files)", file=stdout)
    for run in result["runs"]:
        print(f"Run {run}", file=stdout)
    verb = "Would free" if result["dry_run"] else "Freed"
    print(f"{verb} {result['bytes'] / _MIB:,.1f} MiB.", file=stdout)
