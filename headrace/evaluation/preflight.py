"""Checks before training that the run's model can be judged afterwards."""

from headrace.errors import DamagedFileError, JobError
from headrace.manifest import read_manifest
from headrace.runs.history import history_of
from headrace.runs.model_files import verify_model
from headrace.scores import Metrics
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


def check_gate_can_decide(workspace: Workspace, manifest: StorePath, metrics: Metrics) -> None:
    """Raise `JobError` before training if a check has nothing to score. `metrics` are from before it."""
    scored = {source.name for source in read_manifest(manifest)[1].sources if source.held_out}
    for check in workspace.job.gate or ():
        if metrics.get(str(check.metric)) is None and metrics.get("prompts") and check.metric != "loss":
            raise JobError(
                f"gate: `{check.metric}` applies to none of the held-out replies. Choose another metric."
            )
        if metrics.get(str(check.metric)) is None:
            raise JobError(
                f"gate: no held-out data gives `{check.metric}`. Raise `holdout`, or add a "
                "`role: eval` source."
            )
        if check.source is not None and check.source not in scored:
            raise JobError(
                f"gate: nothing of the source '{check.source}' is held out. Raise `holdout`, or give it "
                "`role: eval`. A job that has such a source holds out nothing of the others."
            )


def check_current_model(workspace: Workspace, manifest: StorePath, run: str) -> None:
    """Raise `DamagedFileError` if the current model is missing, or is damaged and the gate will need it.

    A missing model is no error if `run` is the one that trains it again.
    """
    history = history_of(workspace)
    if (lost := history.lost_current) and lost != run:
        raise DamagedFileError(
            f"The current model, {history.model(lost)}, is missing. Restore its folder from a copy, make "
            f"another model current with `headrace promote`, or remove {history.link} to start afresh."
        )
    current = history.current
    if current and workspace.job.gate is not None and read_manifest(manifest)[1].groups("held_out"):
        verify_model(history.model(current))
