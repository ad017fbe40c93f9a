"""The gate: decides whether a run's model is better than the current one."""

import math

from headrace.errors import JobError, TokenizerMismatchError
from headrace.evaluation.bootstrap import compare
from headrace.evaluation.scoring import evaluate_cached
from headrace.runs.history import GateResult, history_of
from headrace.scores import Metrics
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


def check_gate(workspace: Workspace, before: Metrics) -> None:
    """So that a gate which cannot decide is found before the training, and not after it."""
    gate = workspace.job.gate
    if gate and before.get(str(gate.metric)) is None:
        raise JobError(
            f"gate: no held-out data gives `{gate.metric}`. Raise `holdout`, or add a `role: eval` source."
        )


def judge(workspace: Workspace, manifest: StorePath, model: StorePath) -> GateResult:
    job, history = workspace.job, history_of(workspace)
    assert job.gate is not None
    metric, margin, current = str(job.gate.metric), job.gate.margin, history.current
    against = f"the current model ({current})" if current else "the base model"
    try:
        incumbent = evaluate_cached(workspace, manifest, current and str(history.model(current)))
    except TokenizerMismatchError:
        obstacle = f"it has another tokenizer. `headrace promote JOB {model.parent.name}` replaces it"
        return GateResult(metric, against, None, None, None, None, margin, False, obstacle)
    ours, theirs, (low, high) = compare(evaluate_cached(workspace, manifest, str(model)), incumbent, metric)
    if not math.isfinite(ours + theirs):
        return GateResult(
            metric, against, None, None, None, None, margin, math.isfinite(ours), "a score is not finite"
        )
    higher = job.objective.plugin.metrics(job.objective.settings)[metric] == "higher"
    gain, interval = (ours - theirs, (low, high)) if higher else (theirs - ours, (-high, -low))
    passed = (interval[0] if job.gate.significant else gain) > margin
    return GateResult(metric, against, ours, theirs, gain, interval, margin, passed)
