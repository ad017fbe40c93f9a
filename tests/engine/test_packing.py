from collections import Counter
from fractions import Fraction
from itertools import combinations, islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.mixing import Mixer
from headrace.packing import pack, pack_in_order
from headrace.shuffling import permutation
from tests.support import real

LENGTHS = st.lists(st.integers(1, 32), max_size=60)


@given(LENGTHS)
def test_every_sample_is_packed_once_and_fits(lengths):
    rows = pack(np.array(lengths, int), 32)
    assert Counter(length for row in rows for length in row) == Counter(lengths)
    assert all(0 < sum(row) <= 32 for row in rows)


@given(st.lists(st.integers(1, 32), min_size=1, max_size=9))
def test_a_row_is_closed_by_the_best_subset(lengths):
    longest, *rest = sorted(lengths, reverse=True)
    totals = (longest + sum(subset) for size in range(len(rest) + 1) for subset in combinations(rest, size))
    assert sum(pack(np.array(lengths), 32)[0]) == max(total for total in totals if total <= 32)


@given(LENGTHS)
def test_packing_in_order_matches_a_plain_loop(lengths):
    starts, used = [], 32
    for number, length in enumerate(lengths):
        if used + length > 32:
            starts.append(number)
            used = 0
        used += length
    assert pack_in_order(np.array(lengths, int), 32) == [*starts, len(lengths)]


@given(
    st.lists(st.fractions(Fraction(1, 20), 20, max_denominator=20), min_size=1, max_size=4),
    st.integers(0, 300),
)
def test_mixing_can_start_anywhere_and_keeps_its_rates(rates, start):
    mixer = Mixer(rates)
    whole = list(islice(mixer.draws(0), start + 20))
    assert list(islice(mixer.draws(start), 20)) == whole[start:]
    assert mixer.position(*whole[start]) == start
    for source, count in enumerate(mixer.counts(start)):
        assert count == sum(drawn == source for drawn, _ in whole[:start])
        assert abs(count - start * rates[source] / sum(rates)) <= len(rates)


def test_permutations_are_fixed_for_all_time():
    assert permutation(8, 0, "rows").tolist() == [5, 4, 7, 1, 2, 3, 0, 6]


def test_gsm8k_fills_its_rows(project):
    source = {
        "path": real("chat/gsm8k/train.jsonl.gz"),
        "fields": {"prompt": "question", "completion": "answer"},
    }
    assert project.job(sources=[source], seq_len=2048).prepare()["fill"] >= 0.99
