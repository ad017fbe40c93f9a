"""The gate: decides whether a run's model is better than the current one."""

import math

from headrace.errors import JobError, TokenizerMismatchError
from headrace.evaluation.bootstrap import compare
from headrace.evaluation.scoring import evaluate_cached
from headrace.runs.history import GateResult, history_of
from headrace.scores import Metrics
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


def check_gate_metric(workspace: Workspace, metrics: Metrics) -> None:
    """Raise `JobError` if the job has a gate whose metric is missing from `metrics`.

    Call it with the starting model's metrics, so that a gate which cannot decide is found before training.
    """
    gate = workspace.job.gate
    if gate and metrics.get(str(gate.metric)) is None:
        raise JobError(
            f"gate: no held-out data gives `{gate.metric}`. Raise `holdout`, or add a `role: eval` source."
        )


def run_gate(workspace: Workspace, manifest: StorePath, model: StorePath) -> GateResult:
    """Compare a candidate model with the incumbent on the manifest's held-out data. The job must have a gate.

    The incumbent is the job's current model, or the base model if none has been promoted. The candidate
    passes if its gain exceeds `gate.margin`. With `gate.significant`, the lower end of the gain's 95%
    interval must.

    An incumbent with another tokenizer cannot be compared, so the candidate fails. If a score is not finite,
    the candidate passes only if its own score is finite.
    """
    job = workspace.job
    assert job.gate is not None
    metric, margin = str(job.gate.metric), job.gate.margin
    history = history_of(workspace)
    current = history.current
    against = f"the current model ({current})" if current else "the base model"

    def without_scores(obstacle: str, *, has_passed: bool) -> GateResult:
        return GateResult(metric, against, None, None, None, None, margin, has_passed, obstacle)

    try:
        incumbent_folder = evaluate_cached(workspace, manifest, current and str(history.model(current)))
    except TokenizerMismatchError:
        obstacle = f"it has another tokenizer. `headrace promote JOB {model.parent.name}` replaces it"
        return without_scores(obstacle, has_passed=False)
    candidate_folder = evaluate_cached(workspace, manifest, str(model))
    candidate, incumbent, (low, high) = compare(candidate_folder, incumbent_folder, metric)
    if not math.isfinite(candidate + incumbent):
        return without_scores("a score is not finite", has_passed=math.isfinite(candidate))
    if job.objective.plugin.metrics(job.objective.settings)[metric] == "higher":
        gain, interval = candidate - incumbent, (low, high)
    else:
        gain, interval = incumbent - candidate, (-high, -low)
    has_passed = (interval[0] if job.gate.significant else gain) > margin
    return GateResult(metric, against, candidate, incumbent, gain, interval, margin, has_passed)
