"""`headrace promote JOB [RUN]`: choosing the current model by hand, rolling back, and pinning."""

import json
from typing import TYPE_CHECKING, Annotated, TypedDict

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFile, JobFlags, Stdout
from headrace.errors import JobError

if TYPE_CHECKING:
    from headrace.reports.results import ExportFigures
    from headrace.runs.history import History


class PromoteResult(TypedDict):
    """The result of `headrace promote`."""

    run: str
    current: str
    """The path of the link to the job's current model, which is now that run's."""
    pinned: bool
    exports: list["ExportFigures"]


def promote(
    job: JobFile,
    run: Annotated[
        str | None,
        Parameter(
            help="The run's id or folder. Default: the run that was current before, or with --pin or --unpin "
            "the current one."
        ),
    ] = None,
    /,
    *,
    pin: Annotated[bool, Parameter(help="Keep runs from replacing the model, until --unpin.")] = False,
    unpin: Annotated[bool, Parameter(help="Let runs replace the current model again.")] = False,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Make a finished run's model the current one, without asking the gate, and export it."""
    from headrace.cli.delivery import deliver_choice, finish_exports
    from headrace.erasure.replaced import remove_replaced
    from headrace.reports.history_page import refresh_history_page
    from headrace.runs.history import history_of
    from headrace.runs.model_files import verify_model

    if pin and unpin:
        raise JobError("Give --pin or --unpin, not both.")
    if run == "":
        raise JobError("The name of the run is empty. To roll back, leave it out.")
    with flags.open_workspace(job) as workspace:
        history = history_of(workspace)
        with history.lock_promotion():
            was_pinned = history.is_pinned  # read first, so that damage is found before the link moves
            before, past = history.current, {promotion.run for promotion in history.promotions()}
            is_moving = bool(run) or not (pin or unpin)
            run_id = _move_link(history, run) if is_moving else history.current
            if run_id is None:
                raise JobError("No model is current. `headrace history` lists the runs to name.")
            if pin and not is_moving:
                verify_model(history.model(run_id))
            if pin or unpin:
                history.set_pin(run_id, is_pinned=pin)
        remove_replaced(history)
        is_pinned = pin or (was_pinned and not unpin)
        refresh_history_page(history, workspace.job.name)
        exports = (
            deliver_choice(job, workspace, flags, is_rollback=run_id in past) if run_id != before else []
        )
    result = PromoteResult(run=run_id, current=str(history.link), pinned=is_pinned, exports=exports)
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        print(f"{result['current']} is {'now ' * is_moving}the model of {run_id}.", file=stdout)
        if is_pinned:
            print("It is pinned: no run replaces it until `headrace promote JOB --unpin`.", file=stdout)
        else:
            print("A later run may replace it. `headrace promote JOB --pin` prevents that.", file=stdout)
    finish_exports(exports, None if flags.as_json else stdout)


def _move_link(history: "History", name: str | None) -> str:
    """Make the named run current, or else roll back, and return the run's id."""
    from headrace.runs.erasures import find_marked
    from headrace.runs.model_files import verify_model

    if name in {str(night + 1) for night in range(len(history.runs()))}:
        raise JobError(f"'{name}' may be the number of a night. Give more of the run's id.")
    run = history.find(name) if name else history.previous()
    if run is None:
        raise JobError("No model was current before this one. `headrace history` lists the runs to name.")
    if run in find_marked(history):
        raise JobError(f"The model of the run {run} has learnt from erased records, so it cannot be chosen.")
    if not history.model(run).exists():
        raise JobError(f"The model of the run {run} has been freed by `headrace gc`.")
    verify_model(history.model(run))
    history.promote(run, "hand" if name else "going back")
    return run
