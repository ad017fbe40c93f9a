"""The validation split, on which a run chooses its checkpoint and a sweep its settings."""

import logging
from functools import cached_property

from headrace.errors import JobError
from headrace.evaluation.examples import load_examples
from headrace.evaluation.held_out import HeldOut
from headrace.evaluation.rating import Rater
from headrace.manifest import find_validation
from headrace.runs.defaults import find_holdout_by
from headrace.runs.run import Run
from headrace.runs.seen import NOTHING_SEEN, Seen, find_seen
from headrace.scores import Metrics, Scores
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_FEW_RECORDS = 30


class Validation:
    """The validation records of a run on `manifest`. Those that its starting model has seen do not count."""

    def __init__(self, workspace: Workspace, manifest: StorePath, run: Run) -> None:
        validation = find_validation(manifest)
        if validation is None:
            raise JobError(
                f"{manifest} was prepared without a validation split. Run `headrace prepare` again."
            )
        self.manifest = validation
        """The manifest that holds these records out."""
        self._workspace = workspace
        self._run = run

    def check_can_choose(self) -> None:
        """Raise `JobError` before training if the records could rank nothing. Warn if they are few."""
        job, held_out = self._workspace.job, self._find_records(Scores())
        total, seen = len(held_out.keys), held_out.count_seen(self._seen)
        if not total:
            raise JobError("No record falls in the validation split. Raise `holdout`, which sizes it.")
        if seen == total:
            raise JobError(
                f"The model that this run starts from was trained on all {total:,} validation records, so "
                "they can choose nothing. Start from the base model, or add new data."
            )
        if seen:
            log.info(
                "%d of %d validation records do not count: the starting model has seen them.", seen, total
            )
        if total - seen < _FEW_RECORDS:
            log.warning(
                "Only %d validation records count, so chance may choose. Raise `holdout`.", total - seen
            )
        if job.all_scorers:
            rater = Rater(self._workspace, load_examples(self._workspace, self.manifest))
            if any(job.main_metric in each.metrics and not rater.applies(each) for each in job.all_scorers):
                raise JobError(
                    f"`{job.main_metric}` applies to no reply in the validation split, so it can choose "
                    "nothing. Put another metric first in `gate`."
                )

    def without_seen(self, metrics: Metrics, scores: Scores) -> Metrics:
        """Return an evaluation's metrics, with each overall score that can rank taken on unseen records."""
        if self._seen is NOTHING_SEEN:
            return metrics
        names = [name for name in self._workspace.job.metrics if name in scores.units]
        model = self._find_records(scores).align(None, scores, self._seen, names)
        return {**metrics, **{name: model.score(name, ~model.is_seen) for name in names}}

    def _find_records(self, scores: Scores) -> HeldOut:
        return HeldOut(self.manifest, scores, is_by_topic=find_holdout_by(self._workspace) == "topic")

    @cached_property
    def _seen(self) -> Seen:
        start = self._run.description["started_from"] or self._run.description.get("base_run")
        return find_seen(self._workspace.store, start) if start else NOTHING_SEEN
