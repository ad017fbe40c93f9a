"""The gate's rules, which decide from scores alone. docs/reference/gate.md states them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from headrace.evaluation.paired import Comparison, ScoredModel, Units, compare, select_units
from headrace.runs.verdict import MIN_TOPICS, CheckResult, GateResult
from headrace.settings.job import Check

_NO_RECORDS = "no held-out record is left that training has not seen. Add new data, or a `role: eval` source"
_NOT_FINITE = "a score is not finite"


@dataclass(frozen=True)
class Gate:
    """A job's checks, applied to one candidate model."""

    checks: Sequence[Check]
    """Empty for a job without a `gate` key, which refuses only a model that is plainly worse."""
    directions: Mapping[str, Literal["higher", "lower"]]
    """The result of `Objective.metrics`."""
    units: Units
    candidate: ScoredModel
    incumbent: ScoredModel | str
    """The current model, or else the base model. Or the reason why the current model cannot be scored."""
    against: str
    """The incumbent, in words."""
    rivals: Sequence[ScoredModel] = ()
    """Earlier promoted models that may be better than the incumbent, oldest first."""
    base: ScoredModel | None = None
    """A model that cannot be compared with the incumbent must at least not be plainly worse than this."""
    must_replace: bool = False
    """Whether the incumbent has learnt from erased records. The candidate then need not beat it."""

    def decide(self) -> GateResult:
        """Apply each check, and then look for any score that is plainly worse."""
        if self.must_replace and (usual := replace(self, must_replace=False).decide()).has_passed:
            return usual
        results = [result for check in self.checks for result in self._apply(check)]
        guards = list(self._iter_guards())
        results += [guard for guard in guards if not guard.has_passed and guard not in results]
        results = results or guards[:1]
        results += [guard for guard in guards if self._is_all_seen(guard) and guard not in results]
        left_out = 0
        if isinstance(self.incumbent, ScoredModel):
            left_out = int(self.units.records[self.candidate.is_seen | self.incumbent.is_seen].sum())
        first = structs.replace(results[0], has_passed=all(result.has_passed for result in results))
        return GateResult(**structs.asdict(first), checks=results, left_out=left_out)

    def find_next_rivals(self) -> list[ScoredModel]:
        """Return the models that later candidates must also face, if this one is promoted.

        Scores are noisy, so the best model is not known. For each margin below zero two are kept: the one
        with the top score, and the oldest that none has significantly beaten.
        """
        promoted = [*self._promoted, self.candidate]
        kept = set()
        for check in self.checks:
            metric, source = str(check.metric), check.source
            is_used = select_units(self.units, metric, source, *promoted)
            if check.margin >= 0:
                continue
            if not is_used.any():  # nothing tells them apart tonight
                return self._promoted
            scores = [self._sign(metric) * model.score(metric, is_used) for model in promoted]
            kept.add(
                max(range(len(scores)), key=lambda n: scores[n] if math.isfinite(scores[n]) else -math.inf)
            )
            is_beaten = (
                any(self._is_significantly_better(later, model, check) for later in promoted[n + 1 :])
                for n, model in enumerate(promoted)
            )
            kept.add(next(n for n, beaten in enumerate(is_beaten) if not beaten))
        return [model for n, model in enumerate(self._promoted) if n in kept]

    @property
    def _promoted(self) -> list[ScoredModel]:
        if isinstance(self.incumbent, ScoredModel) and self.incumbent.run:
            return [*self.rivals, self.incumbent]
        return list(self.rivals)

    def _apply(self, check: Check) -> Iterator[CheckResult]:
        needs_gain = check.needs_gain and not self.must_replace
        if needs_gain:
            results = [self._check_gain(check, self.incumbent, self.against)]
            if check.margin < 0:
                against_rivals = (
                    self._check_gain(check, rival, f"the best model promoted so far ({rival.run})")
                    for rival in self.rivals
                )
                results += [result for result in against_rivals if not result.obstacle]
            yield min(results, key=lambda result: (result.has_passed, result.gain or 0))
        if check.at_most is not None:
            yield self._check_bound(check, "at_most", check.at_most)
        if check.at_least is not None:
            yield self._check_bound(check, "at_least", check.at_least)
        if not needs_gain and (check.needs_gain or (check.at_most is None and check.at_least is None)):
            yield self._guard(str(check.metric), check.source)

    def _check_gain(self, check: Check, other: ScoredModel | str, against: str) -> CheckResult:
        result = self._measure(str(check.metric), check.source, other, against)
        result.margin, result.rule = check.margin, "significant" if check.significant else "margin"
        if result.gain is None:
            return result
        if result.interval:
            result.smallest_gain = check.margin + result.gain - result.interval[0]
        if check.significant:
            is_enough = (result.topics or 0) >= MIN_TOPICS
            result.has_passed = bool(is_enough and result.interval and result.interval[0] > check.margin)
        else:
            result.has_passed = result.gain > check.margin
        return result

    def _check_bound(self, check: Check, rule: Literal["at_most", "at_least"], limit: float) -> CheckResult:
        metric = str(check.metric)
        result = CheckResult(
            metric=metric, source=check.source, against="its bound", rule=rule, limit=limit, has_passed=False
        )
        is_used = select_units(self.units, metric, check.source, self.candidate)
        if not is_used.any():
            result.obstacle = _NO_RECORDS
        elif not math.isfinite(score := self.candidate.score(metric, is_used)):
            result.obstacle = _NOT_FINITE
        else:
            result.candidate = score
            result.has_passed = score <= limit if rule == "at_most" else score >= limit
        return result

    def _iter_guards(self) -> Iterator[CheckResult]:
        """Test each metric of the gate for being plainly worse, overall and on each source without a margin.

        Several sources may each be too small to show what they show together, so the overall score counts
        too, unless any margin is stated. The score of a sole source is the overall score.
        """
        for metric in dict.fromkeys(str(check.metric) for check in self.checks) or list(self.directions)[:1]:
            with_margin = {
                check.source
                for check in self.checks
                if check.has_margin and check.metric == metric and not self.must_replace
            }
            for source in self.units.scopes:
                if not (source in with_margin if source else with_margin):
                    yield self._guard(metric, source)

    def _is_all_seen(self, guard: CheckResult) -> bool:
        """Return whether a source has scores, but none that a guard may use."""
        if guard.source is None or guard.obstacle != _NO_RECORDS:
            return False
        return bool(self.candidate.weights[guard.metric][self.units.sources[guard.source]].any())

    def _guard(self, metric: str, source: str | None) -> CheckResult:
        """Test a score against the incumbent's, or against the base model's if those cannot be compared."""
        result = self._guard_against(metric, source, self.incumbent, self.against)
        if result.obstacle and result.has_passed and self.base:
            fallback = self._guard_against(metric, source, self.base, "the base model")
            return result if fallback.has_passed else fallback
        return result

    def _guard_against(
        self, metric: str, source: str | None, other: ScoredModel | str, against: str
    ) -> CheckResult:
        """Pass a score unless it is plainly worse or not finite. One that cannot be compared passes."""
        tolerances = {
            check.source: check.tolerance
            for check in self.checks
            if check.metric == metric and "tolerance" in check.model_fields_set
        }
        tolerance = tolerances.get(source, tolerances.get(None, Check().tolerance))
        result = self._measure(metric, source, other, against)
        result.rule = "tolerance"
        result.has_passed |= result.obstacle != _NOT_FINITE
        if result.gain is not None and result.incumbent is not None:
            result.margin = -tolerance * abs(result.incumbent)
            is_plainly_worse = result.interval is not None and result.interval[1] < result.margin
            # A handful of records gives a wide interval or none, but a loss that has doubled needs no more.
            is_ruined = result.gain < min(-abs(result.incumbent), result.margin) < 0
            is_few = (result.topics or 0) < MIN_TOPICS and source is None
            result.has_passed = not (is_plainly_worse or (is_few and is_ruined))
        return result

    def _measure(
        self, metric: str, source: str | None, other: ScoredModel | str, against: str
    ) -> CheckResult:
        """Return the figures of a comparison. It passes only if `other` alone has no finite score."""
        result = CheckResult(metric=metric, source=source, against=against, has_passed=False)
        if isinstance(other, str):
            result.obstacle = other
        elif not (comparison := compare(self.units, self.candidate, other, metric, source)):
            result.obstacle = _NO_RECORDS
        elif not math.isfinite(comparison.first + comparison.second):
            result.obstacle, result.has_passed = _NOT_FINITE, math.isfinite(comparison.first)
        else:
            result.candidate, result.incumbent, result.topics, half_width = comparison
            result.gain = gain = self._gain(metric, comparison)
            result.interval = None if half_width is None else (gain - half_width, gain + half_width)
        return result

    def _is_significantly_better(self, first: ScoredModel, second: ScoredModel, check: Check) -> bool:
        comparison = compare(self.units, first, second, str(check.metric), check.source)
        if comparison is None or comparison.half_width is None or comparison.topics < MIN_TOPICS:
            return False
        return self._gain(str(check.metric), comparison) > comparison.half_width

    def _gain(self, metric: str, comparison: Comparison) -> float:
        return self._sign(metric) * (comparison.first - comparison.second)

    def _sign(self, metric: str) -> int:
        return 1 if self.directions[metric] == "higher" else -1
