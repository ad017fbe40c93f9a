from hypothesis import given
from hypothesis import strategies as st

from headrace.strings.encoding import decode_text


@given(st.text('ab1 ,;"{=\t\n£é→ツ👍я你'), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_unicode_text_is_decoded_as_it_was_written(text, encoding):
    assert decode_text(text.encode(encoding)) == text
