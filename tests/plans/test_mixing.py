from fractions import Fraction
from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from headrace.plans.mixing import Mixer


@given(
    st.lists(st.fractions(Fraction(1, 20), 20, max_denominator=20), min_size=1, max_size=4),
    st.integers(0, 300),
)
def test_mixing_can_start_anywhere_and_keeps_its_rates(rates, start):
    mixer = Mixer(rates)
    all_draws = list(islice(mixer.draws(0), start + 20))
    assert list(islice(mixer.draws(start), 20)) == all_draws[start:]
    assert mixer.position(*all_draws[start]) == start
    for source, count in enumerate(mixer.counts(start)):
        assert count == sum(drawn == source for drawn, _ in all_draws[:start])
        assert abs(count - start * rates[source] / sum(rates)) <= len(rates)
