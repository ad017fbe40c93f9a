"""The stored results of the gate, and the sentences that explain them."""

from typing import Literal

import msgspec
from msgspec import Struct

MIN_TOPICS = 10
"""With fewer independent records than this, their spread says too little for `significant`."""

Hold = Literal["no-promote", "pinned", "withdrawn", "untrained"]
"""Why a model that the gate would promote is not: `--no-promote`, a pin, removed records, or no signal."""


class CheckResult(Struct, kw_only=True):
    """One check of a candidate model. `str` gives it as a phrase."""

    metric: str
    against: str
    """The incumbent, in words."""
    candidate: float | None = None
    incumbent: float | None = None
    gain: float | None = None
    """The difference of the two scores, signed so that a positive gain means the candidate is better."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `gain`, or None if fewer than two independent records were compared."""
    margin: float = 0.0
    has_passed: bool = msgspec.field(name="passed")
    obstacle: str | None = None
    """Why the models could not be compared. If it is set, the scores, gain and interval are None."""
    rule: Literal["margin", "significant", "tolerance", "at_most", "at_least"] = "margin"
    """What had to hold. For `tolerance`, `margin` is the lowest gain that the interval's top may have."""
    limit: float | None = None
    """The bound of `at_most` or `at_least`."""
    source: str | None = None
    """None for all sources together."""
    topics: int | None = None
    """The number of independent records that were compared."""
    smallest_gain: float | None = None
    """The smallest gain whose interval would lie above the margin, at the spread that was found."""

    def __str__(self) -> str:
        name = f"{self.metric} on {self.source}" if self.source else self.metric
        if self.obstacle:
            verb = "checked" if self.limit is not None else f"compared with {self.against}"
            return f"{name} cannot be {verb}: {self.obstacle}"
        if self.limit is not None:
            negation = "" if self.has_passed else "not "
            return f"{name} {self.candidate:.4f} is {negation}{self.rule.replace('_', ' ')} {self.limit:g}"
        spread = "no interval, from 1 independent record"
        if self.interval:
            spread = "95% interval {:+.4f} to {:+.4f}".format(*self.interval)
        phrase = (
            f"{name} {self.candidate:.4f} against {self.incumbent:.4f} for {self.against}: "
            f"a gain of {self.gain:+.4f} ({spread})"
        )
        if self.rule == "tolerance":
            return f"{phrase}, which is {'not ' * self.has_passed}plainly worse"
        return f"{phrase}, margin {self.margin:g}{self._explain_power()}"

    def _explain_power(self) -> str:
        """Say what the records could show, if `significant` is the reason for a refusal."""
        if self.rule != "significant" or self.has_passed or self.topics is None:
            return ""
        if self.topics >= MIN_TOPICS and self.interval and self.interval[1] < self.margin:
            return ""  # the records were enough to show that it misses the margin
        if self.smallest_gain is None:
            return f". 1 independent record can show no gain, and `significant` needs {MIN_TOPICS}"
        power = (
            f". {self.topics:,} independent records could show a gain of {self.smallest_gain:+.4f} or more"
        )
        return (
            power if self.topics >= MIN_TOPICS else f"{power}, but `significant` needs {MIN_TOPICS} of them"
        )


class GateResult(CheckResult, kw_only=True):
    """The gate's decision. It repeats the fields of its first check, but `has_passed` stands for all."""

    checks: list[CheckResult] = msgspec.field(default_factory=list)
    """The job's checks in order, each score that is plainly worse, and each source that is wholly seen.

    Empty in release 0.1.0.
    """
    left_out: int = 0
    """The number of held-out records that were not compared, because either model has seen them."""

    def __str__(self) -> str:
        deciding = [check for check in self.checks if check.has_passed == self.has_passed]
        phrases = []
        for before, check in zip([None, *deciding], deciding, strict=False):
            repeats_figures = before and check.gain is not None and _subject(before) == _subject(check)
            is_plainly_worse = check.rule == "tolerance" and not check.has_passed
            phrases.append("it is plainly worse" if repeats_figures and is_plainly_worse else str(check))
        text = "; ".join(dict.fromkeys(phrases)) or CheckResult.__str__(self)
        if self.left_out:
            records = (
                "1 held-out record is" if self.left_out == 1 else f"{self.left_out:,} held-out records are"
            )
            text += f". {records} left out, as seen in training"
        return text


def _subject(check: CheckResult) -> object:
    return check.metric, check.source, check.gain


class ScoreRow(Struct):
    """One metric of the base, current and new model, on the held-out records that none of them has seen."""

    metric: str
    source: str | None
    """None for all sources together."""
    records: int
    base: float | None
    current: float | None
    """Of the model that was current when the new one was judged, or None if there was none to compare."""
    new: float | None
