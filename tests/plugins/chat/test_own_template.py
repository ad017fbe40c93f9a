"""The template that `headrace init` writes."""

import json
from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.support import ROOT

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.text('\\"/u, :\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@cache
def tokenizer():
    return tiny.tokenizer_for((ROOT / "plugins/chat/chatml.jinja").read_text())


def render(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return tokenizer().apply_chat_template([{"role": "assistant", "tool_calls": [call]}], tokenize=False)


@given(
    st.dictionaries(st.text(), VALUES, max_size=3), st.booleans(), st.sampled_from([None, 2]), st.booleans()
)
def test_arguments_as_json_text_render_as_the_object_does(arguments, ensure_ascii, indent, is_compact):
    separators = (",", ":") if is_compact else None
    text = json.dumps(arguments, ensure_ascii=ensure_ascii, indent=indent, separators=separators)
    expected = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
    assert (
        render(text)
        == render(arguments)
        == f"<|im_start|>assistant\n<tool_call>{expected}</tool_call><eos>\n"
    )
