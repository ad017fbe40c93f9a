"""Evaluation without training: prepare -> evaluate."""

from headrace.flows.prepare import prepare_data
from headrace.reports.results import EvaluateResult
from headrace.tasks.evaluate import evaluate
from headrace.workspace import Workspace


def evaluate_job(workspace: Workspace, model: str | None) -> EvaluateResult:
    """Prepare the job's data, and score `model`, or else the base model, on the held-out split."""
    return {"metrics": evaluate(workspace, prepare_data(workspace).manifest, model)}
