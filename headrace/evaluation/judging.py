"""Scores a run's model beside the base, current and best models, and puts it through the gate."""

import logging
import math
from dataclasses import dataclass, field

from headrace.errors import DamagedFileError, TokenizerMismatchError
from headrace.evaluation.gate import Gate
from headrace.evaluation.held_out import HeldOut
from headrace.evaluation.paired import ScoredModel, Units, select_units
from headrace.evaluation.scoring import evaluate_cached, load_scores
from headrace.manifest import read_manifest
from headrace.runs.defaults import find_holdout_by
from headrace.runs.erasures import find_marked
from headrace.runs.history import history_of
from headrace.runs.night_scores import NightScores, Series
from headrace.runs.replies import find_changes, read_replies, save_changes
from headrace.runs.run import read_run_file
from headrace.runs.seen import NOTHING_SEEN, find_seen
from headrace.runs.verdict import GateResult, ScoreRow
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Judgement:
    """What comparing a run's model with the others has found. `RunRecord` describes the fields."""

    gate_result: GateResult | None = None
    comparison: list[ScoreRow] = field(default_factory=list)
    rivals: list[str] | None = None
    scores: NightScores | None = None


def judge(workspace: Workspace, manifest: StorePath, run: str) -> Judgement:
    """Compare a finished run's model with the incumbent: the current model, or else the base model.

    There is no `gate_result` under `gate: false`, for a model that is current already, or for the first model
    of a job without a `gate` key.
    """
    job, history = workspace.job, history_of(workspace)
    directions = job.metrics
    if not (directions and read_manifest(manifest)[1].groups("held_out")):
        return Judgement()
    scorer = _Scorer(workspace, manifest, run)
    directions = {metric: directions[metric] for metric in scorer.metrics}
    candidate, base, units = scorer.score(run), scorer.score(None), scorer.held_out.units

    current = None if history.current == run else history.current
    incumbent = scorer.score_current(current, run) if current else base
    scored_current = incumbent if current and isinstance(incumbent, ScoredModel) else None
    comparison = _tabulate(units, list(directions), base, scored_current, candidate)
    scores = scorer.collect_night(candidate, scored_current)
    marked = find_marked(history)
    if job.all_scorers and history.current != run:  # a marked model's replies may repeat what was erased
        scorer.save_changed_replies(candidate, base if current in marked else scored_current or base)
    if job.gate is None or history.current == run:
        return Judgement(None, comparison, None, scores)

    if current and scorer.has_other_reference(current, run):
        log.info("The current model had another reference, so the new one is judged against its own base.")
        current, incumbent = None, base
    needs_rivals = any(check.margin < 0 for check in job.gate)
    rivals = scorer.score_rivals(history.rivals(current), run) if needs_rivals and current else []
    against = (
        f"the {'marked ' * (current in marked)}current model ({current})" if current else "the base model"
    )
    gate = Gate(job.gate, directions, units, candidate, incumbent, against, rivals, base, current in marked)
    next_rivals = [str(model.run) for model in gate.find_next_rivals()] if needs_rivals else None
    result = gate.decide()
    if not (job.gate or history.current):
        if not result.has_passed:
            log.warning("The job has no `gate`, so its first model is not refused for this: %s.", result)
        return Judgement(None, comparison, None, scores)
    return Judgement(result, comparison, next_rivals, scores)


class _Scorer:
    """Scores models on a manifest's held-out records. The units are those of the run under judgement."""

    def __init__(self, workspace: Workspace, manifest: StorePath, run: str) -> None:
        self._workspace = workspace
        self._manifest = manifest
        self._history = history_of(workspace)
        run_file = read_run_file(self._history.model(run).parent)
        self._base_run = run_file.get("base_run") if run_file else None
        scores = load_scores(workspace, manifest, str(self._history.model(run)))
        self.held_out = HeldOut(manifest, scores, is_by_topic=find_holdout_by(workspace) == "topic")
        job = workspace.job
        optional = {metric for scorer in job.scorers for metric in scorer.metrics}
        optional -= {check.metric for check in job.gate or ()}
        self.metrics = [metric for metric in job.metrics if metric in scores.units or metric not in optional]
        """The job's metrics, without those of its scorers that apply to no record."""

    def score(self, run: str | None) -> ScoredModel:
        """Score the model of a run, or for None the base model."""
        scores = load_scores(self._workspace, self._manifest, run and str(self._history.model(run)))
        trained_by = run or self._base_run
        seen = find_seen(self._workspace.store, trained_by) if trained_by else NOTHING_SEEN
        if seen.unknown:
            log.warning(
                "The records that the run %s trained on are no longer known, so the model of %s may have "
                "seen held-out ones.",
                seen.unknown[-1],
                trained_by,
            )
        return self.held_out.align(run, scores, seen, self.metrics)

    def score_current(self, current: str, candidate: str) -> ScoredModel | str:
        """Score the current model, or return why it cannot be compared.

        A model from another base may not fit today's data at all, as after a change of `kind`. Whatever
        fails then is a reason. For any other model it is an error, unless the job has `gate: false`.
        """
        cure = f"`headrace promote JOB {candidate}` replaces it"
        try:
            return self.score(current)
        except TokenizerMismatchError:
            return f"it has another tokenizer. {cure}"
        except Exception as error:
            may_not_fit = self._has_other_base(current, candidate) and not isinstance(error, DamagedFileError)
            if self._workspace.job.gate is not None and not may_not_fit:
                raise
            log.warning("The current model cannot be scored on today's data: %s", error)
            return f"it cannot be scored on today's data. {cure}"

    def has_other_reference(self, current: str, candidate: str) -> bool:
        """Return whether the main metric is relative to a base model that the current model did not have."""
        job = self._workspace.job
        relative = () if job.reference_model else job.objective.plugin.relative_metrics
        return job.main_metric in relative and self._has_other_base(current, candidate)

    def _has_other_base(self, first: str, second: str) -> bool:
        run_files = (read_run_file(self._history.model(run).parent) for run in (first, second))
        return len({run_file and run_file["weights"] for run_file in run_files}) > 1

    def score_rivals(self, runs: list[str], candidate: str) -> list[ScoredModel]:
        rivals = []
        for run in runs:
            try:
                rivals += [self.score(run)] if run != candidate else []
            except (TokenizerMismatchError, DamagedFileError) as error:
                log.warning("The margin is not measured from the model of %s: %s", run, error)
        return rivals

    def save_changed_replies(self, new: ScoredModel, old: ScoredModel) -> None:
        """Save the replies whose scores differ, on records that neither model has seen, for the report."""
        models = (model.run and str(self._history.model(model.run)) for model in (old, new))
        old_lines, new_lines = (
            read_replies(evaluate_cached(self._workspace, self._manifest, m)) for m in models
        )
        unseen = self.held_out.select_names(
            [line["record"] for line in new_lines], ~(old.is_seen | new.is_seen)
        )
        changes = find_changes("current" if old.run else "base", old_lines, new_lines, unseen.__contains__)
        save_changes(self._history.model(str(new.run)).parent, changes)

    def collect_night(self, new: ScoredModel, current: ScoredModel | None) -> NightScores:
        """Return the scores of each unit, for the history page."""
        job, units = self._workspace.job, self.held_out.units
        models = [new, current] if current else [new]
        series = []
        for metric in self.metrics:
            for source in units.scopes:
                is_used = select_units(units, metric, source, *models)
                arrays = [
                    self.held_out.keys,
                    new.weights[metric],
                    *(model.totals[metric] for model in models),
                ]
                series.append(Series(metric, source, *(array[is_used].tobytes() for array in arrays)))
        return NightScores(digest_value(read_manifest(self._manifest)[1].recipes, job.scoring_inputs), series)


def _tabulate(
    units: Units, metrics: list[str], base: ScoredModel, current: ScoredModel | None, new: ScoredModel
) -> list[ScoreRow]:
    rows = []
    for metric in metrics:
        for source in units.scopes:
            is_used = select_units(units, metric, source, *filter(None, [base, current, new]))
            scores = (
                model.score(metric, is_used) if model and is_used.any() else math.nan
                for model in (base, current, new)
            )
            finite = (score if math.isfinite(score) else None for score in scores)
            rows.append(ScoreRow(metric, source, int(is_used.sum()), *finite))
    return rows
