"""The gate's rules and its interval, on made-up scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.evaluation.gate import Gate
from headrace.evaluation.paired import ScoredModel, Units, compare
from headrace.settings.job import Check


def units(count, topic_size=1):
    is_small = np.arange(count) < count // 5
    sources = {"small": is_small, "large": ~is_small}
    return Units(np.arange(count) // topic_size, np.ones(count, np.intp), sources)


def model(values, run="a", seen=0):
    values = np.asarray(values, float)
    return ScoredModel(run, {"m": values}, {"m": np.ones(len(values))}, np.arange(len(values)) < seen)


def decide(checks, new, old, direction="lower", rivals=()):
    checks = [Check(metric="m", **check) for check in checks]
    gate = Gate(checks, {"m": direction}, units(len(new)), model(new, "new"), model(old), "it", rivals)
    return gate.decide()


def noisy(mean, count=100, seed=0):
    return mean + np.random.default_rng(seed).normal(0, 0.01, count)


def test_the_interval_is_paired_and_as_wide_as_theory_says():
    random = np.random.default_rng(1)
    shared, gains = random.normal(0, 10, 400), random.normal(0.3, 1, 400)
    half_width = compare(units(400), model(shared + gains), model(shared), "m").half_width
    assert half_width == pytest.approx(1.9659 * gains.std(ddof=1) / 20, rel=1e-4)


def test_the_records_of_one_topic_count_once():
    gains = noisy(0.1, 12)
    alone = compare(units(12), model(gains), model(np.zeros(12)), "m")
    assert compare(units(60, 5), model(gains.repeat(5)), model(np.zeros(60)), "m") == pytest.approx(alone)


@given(st.lists(st.floats(-1e6, 1e6), min_size=5, max_size=5), st.integers(0, 5))
def test_the_scores_of_seen_records_change_nothing(scores, seen_by_new):
    new, old = noisy(1), noisy(2, seed=1)
    expected = compare(units(100), model(new, seen=5), model(old), "m")
    new[:5] = scores
    assert compare(units(100), model(new, seen=seen_by_new), model(old, seen=5), "m") == expected


@pytest.mark.parametrize(
    ("checks", "small_source", "passes"),
    [
        ([{}], 2.08, True),
        ([{}], 2.12, False),
        ([], 2.12, False),
        ([{"significant": True}], 2.12, False),
        ([{"at_most": 9}], 2.12, False),
        ([{"margin": -1}], 2.12, False),
        ([{}, {"tolerance": 0.1}], 2.12, True),
        ([{}, {"source": "small", "tolerance": 0.01}], 2.08, False),
        ([{}, {"source": "small", "margin": -0.2}], 2.12, True),
        ([{}, {"source": "small", "margin": -0.02}], 2.08, False),
        ([{}, {"source": "large", "margin": -0.2}], 2.12, False),
        ([{}, {"at_most": 1}], 2, False),
        ([{"at_least": 1, "at_most": 1.5}], 2, True),
        ([{"at_least": 1.5}], 2, False),
    ],
)
def test_each_check_must_pass_and_no_source_may_be_plainly_worse(checks, small_source, passes):
    new = np.concatenate([noisy(small_source, 20), noisy(1, 80)])
    assert decide(checks, new, noisy(2, seed=1)).has_passed == passes


def test_a_higher_score_is_better_where_the_metric_says_so():
    assert decide([{"significant": True}], noisy(0.6), noisy(0.5, seed=1), "higher").has_passed
    assert not decide([], noisy(0.4), noisy(0.5, seed=1), "higher").has_passed


@pytest.mark.parametrize(("count", "passes"), [(1, False), (9, False), (10, True)])
def test_too_few_records_are_never_significant(count, passes):
    result = decide([{"significant": True}], noisy(1, count), noisy(2, count, 1))
    assert (result.has_passed, result.topics) == (passes, count)
    assert passes or f"{count} independent record" in str(result)


def test_the_smallest_gain_is_the_one_that_would_just_pass():
    new, old = noisy(2), noisy(2, seed=1)
    result = decide([{"significant": True}], new, old)
    assert f"100 independent records could show a gain of {result.smallest_gain:+.4f}" in str(result)
    shifts = [result.smallest_gain * factor - result.gain for factor in (0.99, 1.01)]
    assert [decide([{"significant": True}], new - shift, old).has_passed for shift in shifts] == [False, True]


def test_small_losses_do_not_add_up():
    current, rivals = model(noisy(1), "0"), []
    for night in range(1, 10):
        candidate = model(noisy(1 + 0.008 * night, seed=night), str(night))
        check = Check(metric="m", margin=-0.02)
        gate = Gate([check], {"m": "lower"}, units(100), candidate, current, "it", rivals)
        if (result := gate.decide()).has_passed:
            current, rivals = candidate, gate.find_next_rivals()
    assert (current.run, result.against) == ("2", "the best model promoted so far (0)")


@pytest.mark.parametrize("checks", [[], [{}], [{"at_most": 9}], [{"margin": -9}]])
def test_a_score_that_is_not_finite_beats_nothing_and_is_beaten_by_anything(checks):
    broken = np.full(100, np.nan)
    assert decide(checks, noisy(1), broken).has_passed
    assert not decide(checks, broken, noisy(1)).has_passed


def test_a_margin_for_one_metric_leaves_the_others_guarded():
    def scored(loss):
        ones = np.ones(100)
        return ScoredModel("a", {"m": noisy(loss), "n": ones}, {"m": ones, "n": ones}, ones == 0)

    checks = [Check(metric="n", margin=-1), Check(metric="m", at_most=9)]
    whole = Units(np.arange(100), np.ones(100, np.intp), {"data": np.ones(100, bool)})
    gates = (Gate(checks, {"m": "lower", "n": "higher"}, whole, scored(n), scored(2), "it") for n in (2, 3))
    assert [gate.decide().has_passed for gate in gates] == [True, False]


def test_the_verdict_names_a_source_that_is_wholly_seen():
    gate = Gate(
        [Check(metric="m")], {"m": "lower"}, units(100), model(noisy(1)), model(noisy(2), seen=20), "it"
    )
    assert (gate.decide().has_passed, "m on small cannot be compared" in str(gate.decide())) == (True, True)
