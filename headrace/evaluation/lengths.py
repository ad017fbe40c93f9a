"""Measures `reply_length`, the characters of a model's replies, which preference tuning tends to inflate."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from headrace.evaluation.examples import ExampleSet, identify
from headrace.plugin.examples import Completion
from headrace.scores import Metrics, Scores

_MAX_PROMPTS_PER_SOURCE = 64


def choose_for_length(examples: ExampleSet, *, is_generated: bool) -> ExampleSet:
    """Return all examples if scorers need their replies anyway, and else some, the same for every model."""
    if is_generated:
        return examples
    by_source = {
        name: sorted(each, key=identify)[:_MAX_PROMPTS_PER_SOURCE]
        for name, each in examples.by_source.items()
    }
    return replace(examples, by_source=by_source)


def measure_lengths(examples: ExampleSet, completions: Sequence[Completion], units: Scores) -> Metrics:
    """Return the mean length and how many replies were cut off, and add each length to `units`."""
    for example, completion in zip(examples.examples, completions, strict=True):
        units.add("reply_length", example.record_id, len(completion.text))
    remaining = iter(completions)
    sources = {name: _average([next(remaining) for _ in each]) for name, each in examples.by_source.items()}
    return {**_average(completions), "sources": sources}


def _average(completions: Sequence[Completion]) -> dict[str, float | None]:
    if not completions:
        return {"reply_length": None}
    return {
        "reply_length": fmean(len(each.text) for each in completions),
        "truncated": sum(each.is_truncated for each in completions),
    }
