from hypothesis import given
from hypothesis import strategies as st

from headrace.strings.encoding import decode_text, detect_encoding


@given(st.text('ab1 ,;"{=\t\n£é→ツ👍я你'), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_unicode_text_is_decoded_as_it_was_written(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@given(st.text("ab \n", max_size=200), st.text("a é£你\n", max_size=2000), st.binary(max_size=20))
def test_what_follows_a_line_of_utf8_has_no_say(before, after, corrupt):
    assert detect_encoding(f"Text: {before}é{after}\nText".encode() + corrupt) == "utf-8"
