"""The `teach` stage: scores each training query's passages with a cross-encoder, for distillation."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.models.resolve import Model, find_model
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.source_data import SourceData
from headrace.plugins.retrieval.vector_cache import VectorCache
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached


class _TeacherSpec(NamedTuple):
    """All that a process on any machine needs to load the teacher."""

    model: Model
    identity: str
    device: str
    trust_remote_code: bool


def add_teacher_scores(workspace: Workspace, listing: Listing) -> Listing:
    """Run the `teach` stage on one source, or reuse its cached result."""
    data = SourceData(workspace, listing)
    model = find_model(str(data.options.teacher), data.job.folder)
    cache_key = "teach", model.identity, data.split_key
    return run_cached(workspace, listing, cache_key, lambda: _add_scores(data, model))


def _add_scores(data: SourceData, model: Model) -> StageOutput:
    """Score each sample's positives, negatives and mined negatives, replacing any scores that it has.

    Scores are cached by query and passage, so the teacher sees only the pairs that are new.
    """
    samples = [sample for sample in data.train_samples if not sample.group.crop]
    pairs = [
        (sample.group.query, passage)
        for sample in samples
        for passage in (
            *sample.group.positives,
            *sample.group.negatives,
            *(data.passages[key] for key in sample.mined),
        )
    ]
    if not pairs:
        return StageOutput()
    teacher = _TeacherSpec(model, model.identity, data.job.execution.device, data.settings.trust_remote_code)

    def compute(chunks: list[list[int]]) -> Iterator[NDArray[Any]]:
        calls = [(teacher, [pairs[n] for n in indices]) for indices in chunks]
        yield from data.pool.map(_score_pairs, calls, "teach", runs_model=True)
        _load_teacher.cache_clear()  # frees the model's memory in this process

    keys = [text_key(f"{query}\0{passage}") for query, passage in pairs]
    cache = VectorCache(data.store, "teacher", model.identity)
    scores = iter(cache.get(keys, compute, "teach")[:, 0].tolist())
    num_replaced = sum(bool(sample.group.positive_scores) for sample in samples)
    for sample in samples:
        group = sample.group
        group.positive_scores = [next(scores) for _ in group.positives]
        group.negative_scores = [next(scores) for _ in (*group.negatives, *sample.mined)]
    notes = {
        "passages scored by the teacher": len(pairs),
        "groups whose own scores the teacher replaced": num_replaced,
    }
    return StageOutput(data=data.save(), notes=notes)


def _score_pairs(teacher: _TeacherSpec, pairs: list[tuple[str, str]]) -> NDArray[Any]:
    """Return the teacher's logit for each (query, passage), with the shape `[pairs, 1]`."""
    scores: NDArray[Any] = _load_teacher(teacher).predict(pairs, show_progress_bar=False)
    return scores[:, None]


@lru_cache(1)
def _load_teacher(teacher: _TeacherSpec) -> Any:
    """Load the `CrossEncoder` once in this process. Raise `JobError` unless it gives one score for a pair."""
    import torch
    from sentence_transformers import CrossEncoder

    from headrace.models.loading import LoadOptions, load_model
    from headrace.plugins.retrieval.embedder import SentenceArchitecture

    model = teacher.model.find_locally(teacher.identity)
    if (model.folder / "1_Pooling").exists():
        raise JobError(f"teacher: {model.name} is an embedder. Name a cross-encoder.")
    build = partial(
        CrossEncoder, activation_fn=torch.nn.Identity()
    )  # distillation takes a softmax over logits
    options = LoadOptions.for_inference("fp32", teacher.device)  # half precision would tie close scores
    encoder = load_model(SentenceArchitecture(build, model), model, options, teacher.trust_remote_code)
    if encoder.num_labels != 1:
        raise JobError(f"teacher: {model.name} gives {encoder.num_labels} scores for a pair, not one.")
    return encoder
