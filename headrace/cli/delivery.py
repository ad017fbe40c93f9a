"""What `promote` and `export` do once a model is current: announce it, export it, and say how that went."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TextIO

from headrace.cli.flags import JobFlags
from headrace.cli.flow_setup import flow_parameters, set_up_flow
from headrace.errors import HeadraceError
from headrace.flows.export import export_job
from headrace.reports.night import describe_export
from headrace.reports.results import ExportFigures
from headrace.runs.history import history_of
from headrace.strings.escape import escape_control_chars
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def deliver_choice(
    job: str, workspace: Workspace, flags: JobFlags, *, is_rollback: bool
) -> list[ExportFigures]:
    """Announce the model that has become current, and export it. A server that is down does not stop that."""
    if flags.direct:
        return export_job(workspace)
    from prefect.settings import get_current_settings

    notify, history = workspace.job.notify, history_of(workspace)
    is_notified = notify and ("rolled-back" if is_rollback else "promoted") in notify.events
    if not (workspace.job.exports or is_notified or get_current_settings().api.url):
        return []
    from headrace.flows import pipeline
    from headrace.orchestration.notifications import Announcer

    with ExitStack() as stack:
        try:
            stack.enter_context(set_up_flow(workspace, flags, needs_sources=False))
        except HeadraceError as error:
            log.warning("Nobody is told of this, and any export runs without retries. %s", error)
            return export_job(workspace)
        run = str(history.current)
        Announcer.for_job(workspace.job).announce(
            "rolled-back" if is_rollback else "promoted",
            "the model is rolled back" if is_rollback else "a model is promoted by hand",
            f"`headrace promote` has made the model of the run {run} current.",
            run=run,
            model=str(history.model(run)),
        )
        if not workspace.job.exports:
            return []
        return pipeline.export(**flow_parameters(job, workspace, flags), repeat=False)["exports"]


def finish_exports(exports: Sequence[ExportFigures], stdout: TextIO | None) -> None:
    """Print where the exports are, if there is a `stdout`. Then raise `HeadraceError` if any has failed."""
    for each in exports:
        if stdout and not each["error"]:
            print(escape_control_chars(describe_export(each)), file=stdout)
    if failed := [each["name"] for each in exports if each["error"]]:
        raise HeadraceError(
            f"The current model has not reached: {', '.join(failed)}. Their last good exports stay in place. "
            "`headrace export` or the next run tries again."
        )
