"""The `teach` stage: scores each training query's positives and negatives with a cross-encoder."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.models.resolve import Model, find_model
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.source_data import Contents
from headrace.plugins.retrieval.vector_cache import VectorCache
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached


def teach(workspace: Workspace, listing: Listing) -> Listing:
    contents = Contents(workspace, listing)
    model = find_model(str(contents.options.teacher), contents.job.folder)
    return run_cached(
        workspace, listing, ("teach", model.identity, contents.share), lambda: _teach(contents, model)
    )


def _teach(contents: Contents, model: Model) -> StageOutput:
    samples = [sample for sample in contents.training if not sample.group.crop]
    pairs = [
        (sample.group.query, text)
        for sample in samples
        for text in (
            *sample.group.positives,
            *sample.group.negatives,
            *map(contents.passages.__getitem__, sample.mined),
        )
    ]
    if not pairs:
        return StageOutput()
    teacher = model, model.identity, contents.job.execution.device, contents.settings.trust_remote_code

    def compute(runs: list[list[int]]) -> Iterator[NDArray[Any]]:
        calls = [(teacher, [pairs[place] for place in run]) for run in runs]
        yield from contents.pool.map(_score, calls, "teach", model=True)
        _load.cache_clear()

    keys = [text_key(f"{query}\0{text}") for query, text in pairs]
    scores = iter(
        VectorCache(contents.store, "teacher", model.identity).get(keys, compute, "teach")[:, 0].tolist()
    )
    replaced = sum(bool(sample.group.positive_scores) for sample in samples)
    for sample in samples:
        group = sample.group
        group.positive_scores = [next(scores) for _ in group.positives]
        group.negative_scores = [next(scores) for _ in (*group.negatives, *sample.mined)]
    notes = {
        "passages scored by the teacher": len(pairs),
        "groups whose own scores the teacher replaced": replaced,
    }
    return StageOutput(data=contents.save(), notes=notes)


def _score(teacher: tuple[Model, str, str, bool], pairs: list[tuple[str, str]]) -> NDArray[Any]:
    scores: NDArray[Any] = _load(*teacher).predict(pairs, show_progress_bar=False)
    return scores[:, None]


@lru_cache(1)
def _load(model: Model, identity: str, device: str, trust_remote_code: bool) -> Any:
    import torch
    from sentence_transformers import CrossEncoder

    from headrace.models.precision import pick_device

    model = model.here(identity)
    if (model.folder / "1_Pooling").exists():
        raise JobError(f"teacher: {model.name} is an embedder. Name a cross-encoder.")
    encoder = CrossEncoder(
        str(model.with_weights()),
        device=str(pick_device(device)),
        activation_fn=torch.nn.Identity(),  # distillation takes a softmax over logits
        trust_remote_code=trust_remote_code,
        local_files_only=True,
    )
    if encoder.num_labels != 1:
        raise JobError(f"teacher: {model.name} gives {encoder.num_labels} scores for a pair, not one.")
    return encoder
