"""Checks before training that the run's model can be judged afterwards."""

import logging

from headrace.errors import DamagedFileError, JobError
from headrace.manifest import find_validation, read_manifest
from headrace.runs.history import history_of
from headrace.runs.model_files import verify_model
from headrace.scores import Metrics
from headrace.shards.accounting import VALIDATION
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_FEW_VALIDATION_RECORDS = 30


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


def find_usable_validation(manifest: StorePath, *, warn: bool = True) -> StorePath:
    """Return the manifest of the validation split, or raise `JobError` if it has no records."""
    validation = find_validation(manifest)
    if validation is None:
        raise JobError(f"{manifest} was prepared without a validation split. Run `headrace prepare` again.")
    count = sum(source.account.notes.get(VALIDATION, 0) for source in read_manifest(validation)[1].sources)
    if not count:
        raise JobError("No record falls in the validation split. Raise `holdout`, which sizes it.")
    if warn and count < _FEW_VALIDATION_RECORDS:
        log.warning("The validation split has only %d records, so chance may choose. Raise `holdout`.", count)
    return validation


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
