"""The `exact_match` scorer, and its figures for classification."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from headrace.plugin import Reply
from headrace.plugin.scorer import Answer, Rating, ScorerContext
from headrace.plugins.scorers.reference import ReferenceScorer

MAX_LABELS = 200
_MAX_LABEL_CHARS = 100
_MAX_CONFUSIONS = 10


class ExactMatch(ReferenceScorer):
    """1 if the text equals the reference, outer space and reasoning aside."""

    submetrics = ("macro_f1",)

    def score(self, record: dict[str, Any], reply: Reply) -> float:
        return reply.content == self.read_reference(record).content

    def rate_answers(self, answers: Sequence[Answer], context: ScorerContext) -> list[Rating]:
        ratings, pairs = super().rate_answers(answers, context), self._pair_labels(answers)
        for rating, share in zip(ratings, spread_macro_f1(pairs), strict=False):
            rating.subscores["macro_f1"] = share
        return ratings

    def summarize_answers(self, answers: Sequence[Answer]) -> dict[str, Any]:
        pairs = self._pair_labels(answers)
        counts = Counter((label, given[:_MAX_LABEL_CHARS]) for label, given in pairs if label != given)
        confusions = [
            {"reference": label, "reply": given, "count": count}
            for (label, given), count in counts.most_common(_MAX_CONFUSIONS)
        ]
        return {"confusions": confusions} if pairs else {}

    def _pair_labels(self, answers: Sequence[Answer]) -> list[tuple[str, str]]:
        """Return each reference with its reply, or nothing unless the references are labels."""
        pairs = [(self.read_reference(record).content, reply.content) for record, reply in answers]
        return pairs if are_labels([label for label, _ in pairs]) else []


def are_labels(texts: Sequence[str]) -> bool:
    """Return whether texts are a small set of labels: few, short, of one line, and not all different."""
    distinct = set(texts)
    is_short = all(len(text) <= _MAX_LABEL_CHARS and "\n" not in text for text in distinct)
    return is_short and len(distinct) <= min(MAX_LABELS, len(texts) - 1)


def spread_macro_f1(pairs: Sequence[tuple[str, str]]) -> list[float]:
    """Return a value for each (reference, reply), whose mean is the macro-F1 over the references' labels.

    The gate needs a score for each record, and macro-F1 has none. So each gets the macro-F1 plus its own
    influence on it, which is the derivative by its weight, times the number of records. The influences sum to
    0, and their spread gives the standard error by the delta method.
    """
    hits = Counter(label for label, given in pairs if label == given)
    sizes = Counter(label for label, _ in pairs)
    sizes.update([given for _, given in pairs if given in sizes])
    f1 = {label: 2 * hits[label] / size for label, size in sizes.items()}
    total = sum(f1.values())

    def influence(label: str, given: str) -> float:
        gain = 2 / sizes[label] if label == given else 0
        return gain - sum(f1[each] / sizes[each] for each in (label, given) if each in f1)

    return [(total + len(pairs) * influence(*pair)) / len(f1) for pair in pairs]
