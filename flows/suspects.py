"""Suspect records: on demand, and for each night's new records before they are trained on."""

import logging

from headrace.errors import JobError, TokenizerMismatchError
from headrace.flows.prepare import prepare_data
from headrace.runs.history import history_of
from headrace.runs.suspects import Suspects, find_surprise_alarm
from headrace.store.paths import StorePath
from headrace.tasks.suspects import can_judge, iter_judges, suspects
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_MAX_RECORDS_AT_NIGHT = 2000
_NUM_REPORTED = 5


def find_suspects(workspace: Workspace, num_explained: int, *, by_base_model: bool) -> Suspects:
    """Prepare the job, and rank its newest records by the newest model that has not trained on them."""
    if workspace.job.sampling:
        raise JobError(
            "With `sample`, records have no replies that could be wrong. Read the report's sampled ones."
        )
    prepared = prepare_data(workspace).manifest
    workspace.pool.close()  # scoring needs the memory of the workers
    for judge in () if by_base_model else iter_judges(workspace, prepared):
        try:
            return suspects(workspace, prepared, judge, num_explained)
        except TokenizerMismatchError:
            log.warning(
                "The model of the run %s has another tokenizer, so it cannot score the records.", judge
            )
    objective = workspace.job.objective
    if "loss" in objective.plugin.relative_metrics and not objective.plugin.reference(objective.settings):
        log.warning("The base model is the reference, and gives all records one loss. Train the job first.")
    return suspects(workspace, prepared, None, num_explained)


def watch_new_records(workspace: Workspace, prepared: StorePath) -> Suspects | None:
    """Return the first suspects among the records that are new to the current model, and any alarm.

    A failure only warns: the night can do without them.
    """
    history = history_of(workspace)
    try:
        judge = history.current
        if (
            workspace.job.leased_source
            or workspace.job.sampling
            or not (judge and can_judge(workspace, prepared, judge))
        ):
            return None
        found = suspects(workspace, prepared, judge, _NUM_REPORTED, _MAX_RECORDS_AT_NIGHT)
    except Exception as error:
        log.warning("The current model has not scored the new records, and the run goes on: %s", error)
        return None
    found.suspects, found.alarm = found.suspects[:_NUM_REPORTED], find_surprise_alarm(history, found)
    if found.alarm:
        log.warning("%s", found.alarm)
    return found
