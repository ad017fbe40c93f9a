from collections import Counter
from itertools import combinations

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.shards.packing import pack, pack_in_order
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


def test_gsm8k_fills_its_rows(project):
    source = {
        "path": real("chat/gsm8k/train.jsonl.gz"),
        "fields": {"prompt": "question", "completion": "answer"},
    }
    assert project.job(sources=[source], seq_len=2048).prepare()["fill"] >= 0.99
