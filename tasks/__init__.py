"""A retryable Prefect task for each step of `headrace.steps`."""

from pathlib import Path

from headrace import steps
from headrace.orchestration.task import as_task
from headrace.workspace import Workspace


def _source(workspace: Workspace, parts: str) -> str:
    return workspace.listing(parts)[1].name


def _model(workspace: Workspace, model: str | None) -> str:
    in_store = model and model.startswith(f"{workspace.store.root}/")
    return f"run {Path(str(model)).parent.name}" if in_store else model or workspace.job.model


download = as_task(steps.download, lambda w, source, *_: ("download", w.job.inputs[source].name))
stage = as_task(steps.stage, lambda w, parts, which: (which.name, _source(w, parts)))
parse = as_task(steps.parse, lambda w, parts: ("parse", _source(w, parts)))
words = as_task(steps.words, lambda w, parts: ("words", _source(w, parts)))
augment = as_task(steps.augment, lambda w, parts: ("augment", _source(w, parts)))
convert = as_task(steps.convert, lambda w, parts: ("convert", _source(w, parts)))
tokenize = as_task(steps.tokenize, lambda w, parts: ("tokenize", _source(w, parts)))
select = as_task(steps.select, lambda w, parts: ("select", w.job.name))
train = as_task(steps.train, lambda w, *_: ("train", w.job.name))
evaluate = as_task(steps.evaluate, lambda w, manifest, model=None: ("evaluate", _model(w, model)))
promote = as_task(steps.promote, lambda w, *_: ("promote", w.job.name))
