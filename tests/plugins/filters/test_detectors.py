import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stdnum import luhn

from benchmarks import inputs, redaction
from headrace.plugin import Notes
from headrace.plugins.filters.redact import Redact, RedactSettings
from tests.support import real

KEY = "sk-" + "proj-a1B2c3D4e5F6g7H8i9J0k1L2"


def redact(value, **settings):
    return Redact(RedactSettings(**settings)).open(None, ()).filter(value, Notes())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mail o'hara+x@mail.example.co.uk.", "Mail [EMAIL_1]."),
        ("请写信给josé@example.com谢谢", "请写信给[EMAIL_1]谢谢"),
        ("?to=ann%40example.com&x=1", "?to=[EMAIL_1]&x=1"),
        (r"[{'content': 'Hi\nann@example.com'}]", r"[{'content': 'Hi\n[EMAIL_1]'}]"),
        ("It is +44 20 7946 0958, or 020 7946 0958.", "It is [PHONE_1], or [PHONE_1]."),
        ("(415) 555-2671 x12 or 415.555.2672", "[PHONE_1] or [PHONE_2]"),
        ("415-555-2671 415-555-2672", "[PHONE_1] [PHONE_2]"),
        ("5550123 is it. Yes, call 5550123", "[PHONE_1] is it. Yes, call [PHONE_1]"),
        ("4111 1111 1111 1111 12/29 or 4111111111111111", "[CARD_1] 12/29 or [CARD_1]"),
        ("Amex 3782-822463-10005.", "Amex [CARD_1]."),
        ("To DE89 3704 0044 0532 0130 00 by noon", "To [IBAN_1] by noon"),
        ("7,415-555-0123,415-555-0199/415-555-0100,9", "7,[PHONE_1],[PHONE_2]/[PHONE_3],9"),
        ("4111\u00a01111\u00a01111\u00a01111", "[CARD_1]"),
        (
            "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4\nMIIEowIBAAKCAQEA1234\n"
            "-----END RSA PRIVATE KEY-----",
            "[API_KEY_1]",
        ),
        ("4111 - 1111 - 1111\n1111", "[CARD_1]"),
        ("07911123456, and 4155552671 is my number", "[PHONE_1], and [PHONE_2] is my number"),
        ("[EMAIL_1] and ann@example.com", "[EMAIL_1] and [EMAIL_2]"),
        ("gb82west12345698765432", "[IBAN_1]"),
        ("from 203.0.113.9:8080 and [2001:db8::8a2e:370:7334]", "from [IP_1]:8080 and [[IP_2]]"),
        ("536-90-4399, SSN 536904398", "[SSN_1], SSN [SSN_2]"),
        (f"export KEY={KEY}", "export KEY=[API_KEY_1]"),
        ("Authorization: Bearer 9f8e7d6c5b4a39281706f5e4.", "Authorization: Bearer [API_KEY_1]."),
        ("api_key = 'q8Zr2LmX91kfTT0aPw3e'", "api_key = '[API_KEY_1]'"),
    ],
)
def test_each_value_gets_the_placeholder_of_its_type(text, expected):
    assert redact({"text": text}) == {"text": expected}


@pytest.mark.parametrize(
    "text",
    [
        "4111 1111 1111 1112 fails its checksum, as does DE88 3704 0044 0532 0130 00x",
        "1/3 = 0.4111111111111111, at 1767225600000",
        "He can call for 1000000-250000=750000 more, or $1234567.",
        "Call on 2026-12-31 or 31.12.2026 10:30, in 1999-2004.",
        "Call about order number 12345678, ISBN 978-0-306-40615-7.",
        "127.0.0.1, 999.1.1.1, version 1.2.3.4, 1.2.3.4.5, 12:30:45",
        "x[1::2], Add::Face, std::vector, 00:1a:2b:3c:4d:5e",
        "logo@2x.png, @someone, user@localhost",
        "api_key = YOUR_API_KEY_GOES_HERE, token: process_environment_name, risk-assessment-and-management",
        "open 0900-1700, Chrome/120.0.0.0, git@example.com:a/b",
        "550e8400-e29b-41d4-a716-446655440000",
    ],
)
def test_lookalikes_stay(text):
    record = {"text": text}
    assert redact(record) is record


def test_json_within_a_string_stays_valid_and_keeps_its_spacing():
    arguments = json.dumps({"phone": 4155552671, "to": "\njosé@example.com", "count": 4155552670}, indent=1)
    expected = json.dumps({"phone": "[PHONE_1]", "to": "\n[EMAIL_1]", "count": 4155552670}, indent=1)
    assert redact({"arguments": arguments, "ann@example.com": 1}) == {"arguments": expected, "[EMAIL_2]": 1}


def test_only_an_images_address_and_a_samplers_tokens_are_special():
    url = "http://203.0.113.9/a.png"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "image", "source": {"url": url}}]
    own = {"type": "image", "to": "bo@example.org", "image": "by bo@example.org", "tokens": ["BTC", KEY]}
    assert redact({"parts": parts, "text": json.dumps(parts[0]), "own": own, "phone": 4155550123.0}) == {
        "parts": parts,
        "text": json.dumps(parts[0]),
        "own": {
            "type": "image",
            "to": "[EMAIL_1]",
            "image": "by [EMAIL_1]",
            "tokens": ["BTC", "[API_KEY_1]"],
        },
        "phone": "[PHONE_1]",
    }
    assert redact({"role": "assistant", "content": KEY, "tokens": list(KEY)}).keys() == {"role", "content"}


def test_the_options_choose_add_and_allow():
    text = "C-123456 of ann@example.com and Help@shop.example, on 030 901820 from 203.0.113.9"
    settings = {"types": ["email"], "patterns": {"customer": r"C-\d{6}"}, "allow": ["help@shop.example"]}
    assert redact(text, **settings) == text.replace("C-123456", "[CUSTOMER_1]").replace(
        "ann@example.com", "[EMAIL_1]"
    )
    assert [redact("612 34 56 78", regions=[region]) for region in ("us", "es")] == [
        "612 34 56 78",
        "[PHONE_1]",
    ]


def test_a_model_finds_names_also_far_into_a_long_text():
    filler = "The weather stayed the same. " * 150
    assert redact({"role": "user", "content": f"{filler}We met Maria Jensen in Oslo."}, names=True) == {
        "role": "user",
        "content": f"{filler}We met [NAME_1] in Oslo.",
    }


CARDS = st.from_regex(r"4[0-9]{14}", fullmatch=True).map(lambda start: start + luhn.calc_check_digit(start))
EMAILS = st.from_regex(r"[a-z][a-z0-9.]{0,8}@[a-z]{1,8}\.org", fullmatch=True)


@given(st.one_of(CARDS, EMAILS), st.text(max_size=20), st.text(max_size=20), st.integers(0, 3))
def test_a_value_goes_from_any_surroundings_and_any_depth_of_json(value, before, after, depth):
    record = {"a": [f"{before}, see {value} and {after}"]}
    for _ in range(depth):
        record = {"b": json.dumps(record)}
    redacted = redact(record)
    assert value not in json.dumps(redacted)
    for _ in range(depth):
        redacted = json.loads(redacted["b"])
    assert ", see [" in redacted["a"][0]


@given(st.text('0123456789 .-()+:/@x\\"[]{}an,', max_size=60))
def test_any_text_is_taken_and_changes_only_by_placeholders(text):
    redacted = redact({"text": text})["text"]
    assert redacted == text or "_1]" in redacted


def test_the_labelled_texts_are_redacted_and_gsm8k_is_not():
    data = real("personal-data").parent
    labelled, found, right = (
        each.total() for each in redaction.count_spans(redaction.read_labelled(data)).values()
    )
    assert labelled == 209
    assert min(right / labelled, right / found) >= 0.9
    redactor, records = Redact().open(None, ()), inputs.gsm8k(data)
    assert sum(redactor.filter(record, Notes()) is not record for record in records) < 0.001 * len(records)
