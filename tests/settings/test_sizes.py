import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.settings.sizes import parse_size


@given(st.text("0123456789. kMGib²", max_size=8))
def test_any_text_is_a_size_or_says_what_one_is(text):
    try:
        size = parse_size(text)
    except ValueError as error:
        size = "expected a size" in str(error)
    assert size > 0


@given(
    st.integers(1, 10**6), st.sampled_from([("", 1), ("kB", 1000), (" MiB", 2**20), ("g", 10**9)]), st.text()
)
def test_sizes(number, unit, noise):
    assert parse_size(f"{number}{unit[0]}") == number * unit[1]
    with pytest.raises(ValueError, match="such as 500MB"):
        parse_size(f"-{noise}")
