"""A text file is read in its own encoding, noted or refused. Valid UTF-8 is never read as anything else."""

import json

import pytest

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.plugins.sources import formats, streams
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from headrace.strings.encoding import decode_text

WINDOWS_1252 = {"files read as Windows-1252; `encoding` names another": 1}
ASCII = ["A plain line of text."] * 50


@pytest.fixture
def read(tmp_path):
    def texts_and_notes(content, name="a.jsonl", **settings):
        (tmp_path / name).write_bytes(content)
        notes = Notes()
        pieces = formats.cut(File(name, tmp_path / name), FileSettings(**settings), notes)
        records = [record for _, piece in pieces for _, record in formats.read(piece)]
        return [record.reason if isinstance(record, Invalid) else record["text"] for record in records], notes

    return texts_and_notes


def encode(texts, encoding="utf-8"):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode(encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["£5", "x→y", "¯\\_(ツ)_/¯", "👍" * 400, "<meta charset=cp1252> é"])
def test_unicode_is_read_however_little_it_looks_like_prose(read, text, encoding):
    assert read(encode([text], encoding)) == ([text], {})
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(("encoding", "notes"), [("utf-8", {}), ("cp1252", WINDOWS_1252)])
def test_a_nul_on_an_earlier_line_has_no_say_in_the_encoding(read, encoding, notes):
    texts = [*ASCII[:2], "Padded by a fixed-width export.\0", "The café is open."]
    assert read("\n".join(["text", *texts]).encode(encoding), "a.csv") == (texts, notes)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_no_byte_order_mark(read, encoding):
    assert read(encode([*ASCII, "Café"], encoding)) == ([*ASCII, "Café"], {})


@pytest.mark.parametrize(("encoding", "notes"), [("utf-8", {}), ("cp1252", WINDOWS_1252)])
def test_the_first_accent_may_come_late(read, monkeypatch, encoding, notes):
    monkeypatch.setattr(streams, "PART_BYTES", 200)
    texts = [*ASCII, "Un café, merci.", *ASCII, "Schöne Grüße"]
    assert read(encode(texts, encoding)) == (texts, notes)


def test_a_block_may_end_within_a_character(read, monkeypatch):
    texts = ["A plain line of text.", "Un café, 5 € 👍"]
    content = json.dumps([{"text": text} for text in texts], ensure_ascii=False).encode()
    for size in range(1, 40):
        monkeypatch.setattr(streams, "PART_BYTES", size)
        assert read(content, "a.json") == (texts, {})


@pytest.mark.parametrize("corrupt", [b"caf\xe9", b"caf\xc3", b"\xff\xfe\x81"])
def test_a_corrupt_line_does_not_change_how_the_others_are_read(read, corrupt):
    content = encode(["Un café"]) + b'{"text": "%s"}\n' % corrupt + encode(["Grüße"])
    assert read(content) == (["Un café", "not UTF-8", "Grüße"], {})


def test_a_first_accent_in_windows_1252_is_noted_unless_the_source_says_utf8(read):
    content = encode(["Un café, merci."], "cp1252") + encode(["Grüße"])
    assert read(content)[1] == WINDOWS_1252
    assert read(content, encoding="utf-8") == (["not UTF-8", "Grüße"], {})


def test_a_corrupt_byte_in_a_file_of_one_line_is_noted_or_else_an_error(read):
    content = '[{"text": "Un café"}, {"text": "caf?"}]'.encode().replace(b"?", b"\xe9")
    assert read(content, "a.json")[1] == WINDOWS_1252
    with pytest.raises(JobError, match=r"a\.json:1: not UTF-8"):
        read(content, "a.json", encoding="utf-8")


def test_an_unknown_encoding_is_refused_until_the_source_names_it(read):
    texts = [*ASCII, "Привет мир"]
    assert read(encode(texts, "cp1251")) == ([*ASCII, "not UTF-8"], {})
    with pytest.raises(UnicodeDecodeError):
        decode_text(encode(texts, "cp1251"))
    for encoding in ("cp1251", "utf-8-sig", "utf-16"):  # a byte order mark overrules the key
        assert read(encode(texts, encoding), encoding="cp1251") == (texts, {})
