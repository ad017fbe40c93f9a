import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.plans.replay import ReplaySource, choose_records
from headrace.runs.learnt import NOTHING_LEARNT

RECORD = st.tuples(st.integers(1, 50), st.booleans(), st.integers(1, 3), st.integers(1, 4))


def source(records, weight=None):
    tokens, is_new, age, wait = np.array(records, np.int64).reshape(-1, 4).T
    return ReplaySource(weight, tokens, is_new.astype(bool), age, wait)


@given(
    st.lists(st.lists(RECORD, max_size=30), min_size=1, max_size=3),
    st.sampled_from([0, 0.5, 1, 3]),
    st.booleans(),
    st.integers(0, 9),
)
def test_all_new_records_are_taken_with_their_quota_of_those_that_waited_longest(
    lists, ratio, weighted, seed
):
    sources = [source(records, n + 1.0 if weighted else None) for n, records in enumerate(lists)]
    chosen = choose_records(sources, ratio, seed)
    new, total = sum(each.is_new.sum() for each in sources), sum(map(len, lists))
    assert sum(mask.sum() for mask in chosen) == min(new + round(ratio * new), total)
    for each, mask, again in zip(sources, chosen, choose_records(sources, ratio, seed), strict=True):
        assert mask[each.is_new].all()
        assert (mask == again).all()
        for age in set(each.age):
            old = (each.age == age) & ~each.is_new
            assert each.wait[old & mask].min(initial=9) >= each.wait[old & ~mask].max(initial=0)


def test_replay_is_spread_evenly_over_a_sorted_file():
    (mask,) = choose_records([source([(1, False, 1, 1)] * 1950 + [(1, True, 0, 0)] * 120)], 3, 0)
    by_class = mask[:1950].reshape(65, 30).sum(1)
    assert by_class.max() - by_class.min() <= 3  # by chance it would be about 10


def test_the_nights_tokens_follow_the_weights_wherever_the_new_records_are():
    short = source([(10, False, 1, 1)] * 1000 + [(10, True, 0, 0)] * 50, 1.0)
    long = source([(30, False, 1, 1)] * 1000, 3.0)
    first, second = choose_records([short, long], 3, 0)
    assert (first.sum() * 10, second.sum() * 30) == (1000, 3000)


def test_over_many_nights_no_record_is_starved_and_the_last_nights_records_are_not_ignored():
    learnt, count, longest, recent = NOTHING_LEARNT, 0, 0, 0
    for night in range(60):
        identities = np.arange(1, count + (21 if night else 301), dtype=np.uint64)
        entries, is_new = learnt.look_up(identities), identities > count
        age, wait = (learnt.generation + 1 - entries[key].astype(int) for key in ("first", "last"))
        records = ReplaySource(None, np.ones(len(wait), int), is_new, age, wait)
        (mask,) = choose_records([records], 3, night)
        longest = max(longest, wait[~is_new].max(initial=0))
        recent += (mask & ~is_new & (age <= 3)).sum() * (night >= 10)
        learnt, count = learnt.extend(identities[mask], identities[is_new], identities), len(identities)
    assert longest < 2 * count / 60  # taking strict turns, it would be count / 60
    assert 0.19 < recent / (50 * 60) < 0.22
