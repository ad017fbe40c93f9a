"""The held-out metrics of a preference job. docs/reference/training.md defines them."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from torch import Tensor

from headrace.plugins.preference.collate import StepCounts
from headrace.plugins.preference.losses import PreferenceLoss, Replies
from headrace.scores import Metrics, Scores

_GATED = ("preference_accuracy", "margin", "loss")

_Sample = dict[str, float]


def to_accuracies(margins: Tensor) -> Tensor:
    """Return 1 for each margin above 0, 0 for one below, and a half for a tie. One that is NaN stays so."""
    return (margins.sign() + 1) / 2 + 0 * margins


class HeldOutTally:
    """Collects the scores of held-out samples, by source."""

    def __init__(self, loss: PreferenceLoss, units: Scores, source_names: Sequence[str]) -> None:
        self._loss = loss
        self._units = units
        self._source_names = source_names
        self._samples: dict[int, list[_Sample]] = defaultdict(list)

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
            if lengths.all():
                scores["likelihood_accuracy"] = to_accuracies(-(own.logprobs[0] / lengths).diff())
                scores["length_baseline"] = to_accuracies(-lengths.diff())
            sample = {name: float(value) for name, value in scores.items()}
            self._samples[source].append(sample)
            for name in _GATED:
                self._units.add(name, record_id, sample[name])

    def summarize(self) -> Metrics:
        """Return the means, overall and for each source."""
        overall = _average([sample for samples in self._samples.values() for sample in samples])
        sources = {self._source_names[source]: _average(samples) for source, samples in self._samples.items()}
        return {**dict.fromkeys(_GATED), **overall, "sources": sources}


def _average(samples: list[_Sample]) -> dict[str, Any]:
    names = dict.fromkeys(name for sample in samples for name in sample)
    means = {name: fmean(sample[name] for sample in samples if name in sample) for name in names}
    if "length_baseline" in means:  # the longer reply or the shorter, whichever is right more often
        means["length_baseline"] = max(means["length_baseline"], 1 - means["length_baseline"])
    return means
