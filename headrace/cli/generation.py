"""`headrace generate`: finds the model, and the kind that knows how to use it."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from headrace.errors import JobError
from headrace.models.resolve import find_model
from headrace.plugin import Generation
from headrace.plugin.registry import list_installed
from headrace.runs.history import history_of
from headrace.store.paths import resolve_link, to_store_path
from headrace.strings.urls import scheme
from headrace.workspace import open_workspace


def generate(arguments: Namespace) -> dict[str, Any]:
    name, kinds = (
        arguments.model or arguments.job,
        [point.load() for point in list_installed("kind").values()],
    )
    if Path(arguments.job).is_file() or Path(arguments.job).suffix in (".yaml", ".yml"):
        with open_workspace(arguments.job, arguments.store, arguments.set, guarded=False) as workspace:
            job = workspace.job
            name, kinds = (
                arguments.model or (history_of(workspace).current and history_of(workspace).link),
                [job.kinds[job.kind].plugin],
            )
        if name is None:
            raise JobError(
                f"{job.name} has no current model yet. Run `headrace run`, or name one with --model."
            )
    model = find_model(str(name), Path.cwd())
    kind = next((kind for kind in kinds if kind.generates(model)), None)
    if kind is None:
        raise JobError(f"{name} is not a model that generates, or not one of this kind.")
    arguments.seed %= 2**63
    options = (
        getattr(arguments, key) for key in ("prompt", "given", "out", "max_tokens", "temperature", "seed")
    )
    location = str(resolve_link(to_store_path(model.name))) if scheme(model.name) else model.location
    return {"model": location, **kind.generate(Generation(model, *options))}
