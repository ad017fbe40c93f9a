"""`headrace suspects JOB`: the records that are probably wrong."""

import json
from typing import TYPE_CHECKING, Annotated, TextIO

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, POSITIVE, JobFile, JobFlags, Stdout

if TYPE_CHECKING:
    from headrace.runs.suspects import Suspects

_MAX_CHARS_SHOWN = 200


def suspects(
    job: JobFile,
    /,
    *,
    top: Annotated[
        int, POSITIVE, Parameter(help="How many to show, with the model's own answers. Default: 20.")
    ] = 20,
    all_records: Annotated[
        bool, Parameter(name="--all", help="Score all records with the base model, and not only the newest.")
    ] = False,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Prepare the job, and rank its records by a model that has not trained on them. --json has them all."""
    from headrace.flows.suspects import find_suspects
    from headrace.reports.results import to_json_values

    with flags.open_workspace(job) as workspace:
        found = find_suspects(workspace, top, by_base_model=all_records)
    if flags.as_json:
        loss = found.surprise and found.surprise.loss
        ranking = to_json_values(found.suspects)
        print(
            json.dumps({"run": found.judge, "scored": found.scored, "loss": loss, "suspects": ranking}),
            file=stdout,
        )
    else:
        _print_result(found, top, stdout)


def _print_result(found: "Suspects", top: int, stdout: TextIO) -> None:
    from headrace.reports.templates import shorten
    from headrace.strings.escape import escape_control_chars

    if found.judge:
        lines = [
            f"The model of the run {found.judge} has scored the {found.scored:,} records that are new to it."
        ]
    else:
        lines = [
            f"The base model has scored all {found.scored:,} records. It has not learnt your task, so it "
            "finds broken text better than wrong answers."
        ]
    for rank, suspect in enumerate(found.suspects[:top], 1):
        lines += ["", f"{rank}. {suspect.record}: {suspect.reason}: {suspect.detail}"]
        texts = {"prompt": suspect.prompt, "record": suspect.reference, "model": suspect.answer}
        lines += [
            f"   {label + ':':<8}{shorten(' '.join(text.split()), _MAX_CHARS_SHOWN)}"
            for label, text in texts.items()
            if text is not None
        ]
    print(escape_control_chars("\n".join(lines)), file=stdout)
