from headrace.plans.seeds import permutation


def test_permutations_are_fixed_for_all_time():
    assert permutation(8, 0, "rows").tolist() == [5, 4, 7, 1, 2, 3, 0, 6]
