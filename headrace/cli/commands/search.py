"""`headrace search JOB QUESTION`: the top passages under the base and the current model."""

import json
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Annotated, TextIO, TypedDict

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, POSITIVE, JobFile, JobFlags, Stdout
from headrace.errors import JobError

if TYPE_CHECKING:
    from headrace.models import Model
    from headrace.plugins.retrieval.benchmark import Benchmark
    from headrace.store.paths import StorePath
    from headrace.workspace import Workspace

_MAX_CHARACTERS_SHOWN = 1000


class Hit(TypedDict):
    """One passage that a model finds."""

    score: float
    document: str
    """Its path in the folder, its id in a collection, or else a hash of the passage."""
    place: str | None
    """The line, page or paragraph at which it starts, if it was cut from a document."""
    text: str


class ModelHits(TypedDict):
    model: str
    passages: list[Hit]


class SearchResult(TypedDict):
    """The result of `headrace search`."""

    base: ModelHits
    current: ModelHits | None
    """For the job's current model, or the one that `--model` names."""


def search(
    job: JobFile,
    question: Annotated[str, Parameter(help="What to search for.")],
    /,
    *,
    top: Annotated[int, POSITIVE, Parameter(help="The number of passages for each model. Default: 5.")] = 5,
    model: Annotated[
        str | None, Parameter(metavar="M", help="A folder or hub name, in place of the job's current model.")
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Prepare the job without Prefect, and search its passages with both models."""
    from headrace.flows.prepare import prepare_data
    from headrace.manifest import read_manifest
    from headrace.models.resolve import find_model
    from headrace.plugins.retrieval.benchmark import ask
    from headrace.plugins.retrieval.kind import Retrieval
    from headrace.runs.history import history_of

    if not question.strip():
        raise JobError("QUESTION is empty.")
    with flags.open_workspace(job) as workspace:
        kind, history = workspace.job.kind, history_of(workspace)
        if not issubclass(workspace.job.kinds[kind].plugin, Retrieval):
            raise JobError(
                f"`search` needs a retrieval or reranking job, and this is {kind}. Try `generate`."
            )
        workspace.check()
        name = model or (history.current and str(history.model(history.current)))
        other = find_model(name, Path.cwd()) if name else None
        manifest = prepare_data(workspace).manifest
        asked = ask(*read_manifest(manifest), question)
        result: SearchResult = {
            "base": _search(workspace, manifest, workspace.base_model, asked, top),
            "current": _search(workspace, manifest, other, asked, top) if other else None,
        }
    if flags.as_json:
        print(json.dumps(result), file=stdout)
        return
    _print_hits("Base model", result["base"], stdout)
    if result["current"]:
        _print_hits("Model" if model else "Current model", result["current"], stdout)
    else:
        print(
            "The job has no current model yet. To try one that was not promoted, name it with --model.",
            file=stdout,
        )


def _search(
    workspace: "Workspace", manifest: "StorePath", model: "Model", asked: "Benchmark", top: int
) -> ModelHits:
    """Load a model as evaluation does, so that the vectors which that has cached are used."""
    import numpy as np

    from headrace.evaluation.scoring import digest_weights
    from headrace.plugins.retrieval.kind import Retrieval
    from headrace.runs.model_files import verify_if_trained
    from headrace.runs.precision import find_precision
    from headrace.training.builder import RunBuilder

    verify_if_trained(model)
    job, pool = workspace.job, asked.pool
    training = job.training.model_copy(update={"init": "pretrained", "precision": find_precision(workspace)})
    learner = RunBuilder(workspace, manifest, model, training, "infer").learner
    learner.module.eval()
    kind = job.kinds[job.kind].plugin
    assert issubclass(kind, Retrieval)
    scores, indices = kind.search(workspace, learner, asked, top, digest_weights(workspace, model))
    order = np.argsort(-scores, kind="stable")[:top]
    best = indices[order].tolist()
    passages: list[Hit] = [
        {
            "score": score,
            "document": pool.ids[n],
            "place": pool.places[n] if pool.places else None,
            "text": text.content,
        }
        for score, n, text in zip(scores[order].tolist(), best, pool.load(best), strict=True)
    ]
    return {"model": model.location, "passages": passages}


def _print_hits(title: str, found: ModelHits, stdout: TextIO) -> None:
    from headrace.strings.escape import escape_control_chars

    lines = [f"{title}: {found['model']}", *["  The first stage finds nothing."] * (not found["passages"])]
    for rank, hit in enumerate(found["passages"], 1):
        place = f", {hit['place']}" if hit["place"] else ""
        text = hit["text"][:_MAX_CHARACTERS_SHOWN] + " ..." * (len(hit["text"]) > _MAX_CHARACTERS_SHOWN)
        lines.append(f"{rank:>3}. {hit['document']}{place} ({hit['score']:.3f})")
        lines += [
            fill(line, 100, initial_indent=" " * 5, subsequent_indent=" " * 5) for line in text.splitlines()
        ]
    print(escape_control_chars("\n".join(lines)), end="\n\n", file=stdout)
