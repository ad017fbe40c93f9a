"""The held-out metrics of a preference job. docs/reference/training.md defines them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from headrace.plugins.preference.collate import StepCounts
from headrace.plugins.preference.losses import PreferenceLoss, Replies
from headrace.scores import Metrics, Scores

_OF_EVERY_SAMPLE = ("preference_accuracy", "margin", "loss")
_BALANCED = ("preference_accuracy", "margin")


class _Sample(NamedTuple):
    record_id: str
    thumb: bool | None
    scores: dict[str, float]


_Weighted = tuple[str, float, float]
"""A metric's name, a sample's value, and its weight."""


def to_accuracies(margins: Tensor) -> Tensor:
    """Return 1 for each margin above 0, 0 for one below, and a half for a tie. One that is NaN stays so."""
    return (margins.sign() + 1) / 2 + 0 * margins


class HeldOutTally:
    """Collects the scores of held-out samples, by source."""

    def __init__(self, loss: PreferenceLoss, source_names: Sequence[str]) -> None:
        self._loss = loss
        self._source_names = source_names
        self._samples: dict[str, list[_Sample]] = defaultdict(list)

    def add(self, records: Sequence[tuple[int, str]], replies: Replies, chosen_tokens: Tensor) -> None:
        """Score samples. `records` has the source and the record id of each."""
        margins = self._loss.compute_margins(replies)
        for index, (source, record_id) in enumerate(records):
            own = replies.take(slice(index, index + 1))
            lengths = own.lengths[0]
            counts = StepCounts(
                samples=1,
                replies=int(lengths.count_nonzero()),
                chosen_targets=max(int(lengths[0]), 1),
                chosen_tokens=max(int(chosen_tokens[index]), 1),
            )
            # A baseline would tie a record's loss to the other records.
            scores = {"preference_accuracy": to_accuracies(margins[index]), "margin": margins[index]}
            scores["loss"] = self._loss(own, counts, 0.0)
            if is_pair := lengths.all():
                scores["likelihood_accuracy"] = to_accuracies(-(own.logprobs[0] / lengths).diff())
                scores["length_baseline"] = to_accuracies(-lengths.diff())
            values = {name: float(value) for name, value in scores.items()}
            sample = _Sample(record_id, None if is_pair else bool(lengths[0]), values)
            self._samples[self._source_names[source]].append(sample)

    def summarize(self, units: Scores) -> Metrics:
        """Fill in `units`, and return the means, overall and for each source.

        A source's thumbs up weigh as much together as its thumbs down. Otherwise a model that raised every
        reply alike would beat its reference wherever most thumbs are up.
        """
        sources: dict[str, list[_Weighted]] = defaultdict(list)
        for source, samples in self._samples.items():
            thumbs = Counter(sample.thumb for sample in samples if sample.thumb is not None)
            for record_id, thumb, scores in samples:
                balance = 1.0 if thumb is None else thumbs.total() / len(thumbs) / thumbs[thumb]
                for name, value in scores.items():
                    weight = balance if name in _BALANCED else 1.0
                    sources[source].append((name, value, weight))
                    if name != "length_baseline":
                        units.add(name, record_id, value * weight, weight)
        overall = _average([each for scores in sources.values() for each in scores])
        means = {source: _average(scores) for source, scores in sources.items()}
        return {**dict.fromkeys(_OF_EVERY_SAMPLE), **overall, "sources": means}


def _average(scores: list[_Weighted]) -> dict[str, Any]:
    means = {}
    for metric in dict.fromkeys(name for name, _, _ in scores):
        means[metric] = fmean(*zip(*(rest for name, *rest in scores if name == metric), strict=True))
    if "length_baseline" in means:  # the longer reply or the shorter, whichever is right more often
        means["length_baseline"] = max(means["length_baseline"], 1 - means["length_baseline"])
    return means
