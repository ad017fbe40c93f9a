"""Tells a night's story on the page of the top flow run, whichever subflows and workers do the work."""

from prefect import get_run_logger

from headrace.orchestration.artifacts import publish_night, warn_on_error
from headrace.reports import night
from headrace.reports.results import RunResult, prepare_result
from headrace.runs.history import history_of
from headrace.runs.seen import count_new_records
from headrace.steps.select import PreparedData
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


class NightLog:
    """Writes to Prefect's log, which the terminal does not show: a command prints a summary instead."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._logger = get_run_logger()
        self._data = ""
        if workspace.job.origin:
            self._logger.info(
                "This worker has no job file in %s, so it uses the copy that `headrace deploy` has made.",
                workspace.job.origin,
            )

    def tell_data(self, manifest: StorePath) -> None:
        """Say what there is to train on. Call this before the current model changes."""
        workspace = self._workspace
        with warn_on_error():  # training finds a damaged store too, and knows the cure
            new_records = count_new_records(workspace.store, manifest, history_of(workspace).current)
            self._data = night.describe_data(prepare_result(PreparedData(manifest)), new_records)
            self._logger.info("%s", self._data)

    def tell_result(self, result: RunResult) -> None:
        """Log the steps, the scores, the verdict, the exports and the report, and publish them."""
        logger = self._logger
        for warning in result["warnings"]:
            logger.warning("Data alarm: %s", warning)
        if result["outcome"] != "unchanged":
            for line in (night.describe_training(result), *map(night.describe_score, result["comparison"])):
                logger.info("%s", line)
        is_kept_back = result["outcome"] in ("refused", "held")
        outcome = f"{result['outcome'].capitalize()}. {night.describe_outcome(result)}"
        (logger.warning if is_kept_back else logger.info)("%s", outcome)
        for notice in result["notices"]:
            logger.warning("%s", notice)
        for export in result["exports"]:
            (logger.error if export["error"] else logger.info)("%s", night.describe_export(export))
        if result["report"]:
            logger.info("Report: %s", result["report"])
        publish_night(self._workspace, result, self._data)
