import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.plugins.sources.buckets import compile_glob

WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "[!a]": "[^a]"}
COMPONENTS = ["a", "b", "ab", "ba", "a.b", ".a"]
NAMES = ["/".join(path) for depth in (1, 2, 3) for path in product(COMPONENTS, repeat=depth)]


def reference(pattern):
    """Translate a glob one wildcard at a time, as release 0.1.0 does."""
    tokens = re.findall(r"\*\*/?|\[[^\]]+\]|.", pattern)
    return "".join(
        WILDCARDS.get(token) or (token if token[0] == "[" else re.escape(token)) for token in tokens
    )


@given(
    st.lists(
        st.sampled_from([*WILDCARDS, "a", "b", ".", "/", "[ab]", "[^a]", "[a-b]"]), min_size=1, max_size=6
    )
    .map("".join)
    .filter(lambda pattern: "***" not in pattern and not pattern.endswith("/"))
)
def test_a_glob_matches_the_same_names_as_a_plain_translation(pattern):
    expected = re.compile(reference(pattern))
    assert list(filter(compile_glob(pattern).fullmatch, NAMES)) == list(filter(expected.fullmatch, NAMES))


@pytest.mark.parametrize("pattern", ["**.jsonl", "**/*.jsonl", "***.jsonl"])
def test_two_stars_match_at_any_depth(pattern):
    names = ["a.jsonl", "x/y/b.jsonl", "x/c.json"]
    assert list(filter(compile_glob(pattern).fullmatch, names)) == names[:2]
