"""Evaluation without training: prepare -> evaluate."""

from headrace.errors import JobError
from headrace.flows.prepare import prepare_data
from headrace.job import Job
from headrace.models.server import DEFAULT_TIMEOUT, Server, check_url, is_server_url
from headrace.reports.results import EvaluateResult
from headrace.settings.secrets import check_reference
from headrace.steps.checkpoint_model import export_checkpoint, is_checkpoint
from headrace.tasks.evaluate import evaluate
from headrace.workspace import Workspace


def evaluate_job(workspace: Workspace, model: str | Server | None) -> EvaluateResult:
    """Prepare the job's data, and score `model`, or else the base model, on the held-out split."""
    if isinstance(model, str) and is_checkpoint(model):
        model = str(export_checkpoint(workspace, model))
    return {"metrics": evaluate(workspace, prepare_data(workspace).manifest, model)}


def choose_model(
    job: Job,
    model: str | None,
    model_name: str | None,
    api_key: str | None,
    timeout: float | None,
    no_cache: bool,
) -> str | Server | None:
    """Return what the arguments of `headrace evaluate` ask to score, or raise `JobError`."""
    if not (model and is_server_url(model)):
        if model_name or api_key or timeout or no_cache:
            raise JobError(
                "--model-name, --api-key, --timeout and --no-cache need a server's URL as --model."
            )
        return model
    if not job.scorers:
        raise JobError(
            "A server gives replies and no loss, so the job needs `scorers`, such as [exact_match]."
        )
    flag = "--model"
    try:
        url = check_url(model)
        flag = "--api-key"
        reference = api_key and check_reference(api_key)
    except ValueError as error:
        raise JobError(f"{flag}: {error}") from None
    return Server(url, model_name, reference, timeout or DEFAULT_TIMEOUT, uses_cache=not no_cache)
