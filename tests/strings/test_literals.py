import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.strings.escape import escape_markdown
from headrace.strings.literals import decode_cell

TEXTS = st.text(max_size=8) | st.sampled_from(["it's", '"', "' '", "\\", "array(1)", "a b"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**60), 2**60)
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


def as_arrays(value):
    """What pandas holds after reading Parquet."""
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    array = np.empty(len(value), object)
    for index, item in enumerate(value):
        array[index] = as_arrays(item)
    return array


@given(st.lists(VALUES, max_size=4))
def test_a_list_or_an_array_that_python_printed_is_read_back(value):
    assert decode_cell(str(value)) == value
    assert decode_cell(str(as_arrays(value))) == value


@given(st.text("[]{}()'\",: ab1.-\\\n", max_size=10))
def test_any_other_text_stays_as_it_is(text):
    decoded = decode_cell(f"[{text}]")
    assert decoded == f"[{text}]" or isinstance(decoded, list)


@pytest.mark.parametrize(
    "text", ["[citation needed]", "[1] and [2]", "[open('x')]", "['a'][0]", "{a}", "[1, ...]"]
)
def test_prose_and_code_are_no_list(text):
    assert decode_cell(text) == text


@given(st.text("[]()<>*_`#!&;|\\ \nab:/", min_size=1, max_size=12).filter(str.strip))
def test_escaped_markdown_shows_its_text(text):
    from markdown_it import MarkdownIt

    _, inline, _ = MarkdownIt().parse(f"# {escape_markdown(text)}")
    assert [(token.type, token.content) for token in inline.children] == [("text", " ".join(text.split()))]
