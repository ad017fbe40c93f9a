import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.plugins.sources import formats, streams
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from tests.support import chat, jsonl, sums

ROWS = [{"prompt": 'Say "é",\nplease', "completion": "é"}, {"prompt": "b; c", "completion": "日本"}]


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def records(name, content, **settings):
        """[(origin, record)]"""
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        pieces = formats.cut(File(name, folder / name), FileSettings(**settings), Notes())
        return [(origin.at(line), record) for origin, piece in pieces for line, record in formats.read(piece)]

    return records


def values(found):
    return [record for _, record in found]


TEXT_FILES = {
    "a.jsonl": jsonl(ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": jsonl(ROWS),
    "pretty.jsonl": "".join(json.dumps(row, indent=1) + "\n" for row in ROWS),
    "a.csv": table(ROWS),
    "semicolons.csv": table(ROWS, ";"),
    "titled.CSV": "Our export\n\n" + table(ROWS),
    "a.tsv": table(ROWS, "\t"),
    "nameless": jsonl(ROWS),
}
UNTIDY = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("untidy", UNTIDY)
@pytest.mark.parametrize("name", TEXT_FILES)
def test_an_untidy_or_compressed_file_reads_as_the_clean_one(read, name, untidy):
    assert values(read(name, UNTIDY[untidy](TEXT_FILES[name]))) == ROWS


@pytest.mark.parametrize("untidy", UNTIDY)
def test_untidy_text_reads_as_the_clean_one(read, untidy):
    assert values(read("a.txt", UNTIDY[untidy](" one\n\ntwo\n"))) == [{"text": " one\n\ntwo"}]


def test_other_encodings_are_read_by_their_mark_or_their_setting(read):
    assert values(read("a.csv", table(ROWS).encode("utf-16"))) == ROWS
    latin = table(ROWS[:1]).encode("cp1252")
    assert values(read("a.csv", latin, encoding="cp1252")) == ROWS[:1]
    assert values(read("a.csv", latin)) == ROWS[:1]
    cyrillic = ("text\n" + "Привет мир").encode("cp1251")
    assert values(read("a.csv", cyrillic, encoding="cp1251")) == [{"text": "Привет мир"}]
    with pytest.raises(JobError, match=r"a\.csv:2: not UTF-8.*encoding: cp1251"):
        read("a.csv", cyrillic)


def test_records_know_their_lines(read):
    assert [at for at, _ in read("a.jsonl", "\n{}\n\n{}")] == ["a.jsonl:2", "a.jsonl:4"]
    assert [at for at, _ in read("a.json", TEXT_FILES["a.json"])] == ["a.json:2", "a.json:6"]
    assert [at for at, _ in read("a.json", json.dumps(ROWS))] == ["a.json#1", "a.json#2"]
    assert [at for at, _ in read("a.csv", table(ROWS))] == ["a.csv:2", "a.csv:4"]
    assert read("a.parquet", parquet(ROWS)) == [("a.parquet#1", ROWS[0]), ("a.parquet#2", ROWS[1])]


@pytest.mark.parametrize(
    ("name", "content", "detail"),
    [
        ("a.jsonl", '{"a": "1"}\n{"a": oops}\n{"a": "3"}', "Expecting value at column 7"),
        ("a.jsonl", b'{"a": "1"}\n{"a": "\xff"}\n{"a": "3"}', "encoding"),
        ("a.jsonl", '{"a": "1"}\n{"a": "\\ud800"}\n{"a": "3"}', "surrogate"),
        ("a.csv", 'a\n1\n"never closed\n3', "quotes"),
        ("a.csv", "a\n1\n2,2\n3", "2 cells"),
    ],
)
def test_a_malformed_record_costs_only_itself(read, name, content, detail):
    first, bad, last = values(read(name, content))
    assert [first, last] == [{"a": "1"}, {"a": "3"}]
    assert detail in bad.detail


def test_a_malformed_first_line_costs_only_itself(read):
    bad, good = values(read("a.jsonl", '{"a": \n{"a": 1}\n'))
    assert (bad.reason, good) == ("invalid JSON", {"a": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"a": 1},\n{"a" 2}\n]', r"a\.json:3: invalid JSON"),
        ("a.json", '[\n{"a": 1},\n', r"a\.json:3: invalid JSON"),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())[:-9], "truncated"),
        ("a.parquet", parquet(ROWS)[:-9], "not a valid Parquet"),
        ("a.csv", "a,a\n1,2", "two columns named 'a'"),
        ("a.xyz", "hello", "`format`"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, name, content, message):
    with pytest.raises(JobError, match=message):
        read(name, content)


def test_parquet_does_not_give_one_row_the_keys_of_another(read):
    rows = [{"tools": [{"properties": {"city": "x"}}]}, {"tools": [{"properties": {"isbn": "y"}}]}]
    assert values(read("a.parquet", parquet(rows))) == rows


_TEXT = st.text(st.sampled_from('ab é,;"\n\t[]{}\\'), max_size=8)
_JSON = st.recursive(
    st.none() | st.integers() | _TEXT,
    lambda each: st.lists(each) | st.dictionaries(_TEXT, each),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(_TEXT, _JSON, max_size=3), max_size=4), st.sampled_from([None, 0, 2]))
def test_json_round_trips(read, records, indent):
    assert values(read("a.json", json.dumps(records, indent=indent))) == records
    assert values(read("a.jsonl", jsonl(records))) == records
    with_nan = json.dumps([*records, {"x": float("inf")}], indent=indent)  # which takes the slower reader
    assert values(read("a.json", with_nan))[:-1] == records


@given(st.lists(st.tuples(_TEXT.map("x".__add__), _TEXT), min_size=1, max_size=5), st.sampled_from(",\t;"))
def test_tables_round_trip(read, pairs, delimiter):
    rows = [{"a": a, "b": b} for a, b in pairs]
    assert values(read("a.csv", table(rows, delimiter))) == rows


@given(
    st.binary(max_size=40) | _TEXT.map(str.encode),
    st.sampled_from(["a.json", "a.csv", "a.tsv", "a.txt", "a.parquet", "a.arrow"]),
)
def test_any_bytes_give_records_or_a_clear_error(read, content, name):
    try:
        found = read(name, content)
    except JobError as error:
        found = [(str(error).removeprefix("Cannot read "), Invalid(""))]
    assert all(origin.startswith(name) for origin, _ in found)


@given(
    st.lists(st.sampled_from(["", "", " ", "a", " b c", "long line of text"]), max_size=30),
    st.integers(1, 40),
)
def test_documents_do_not_depend_on_where_the_file_is_cut(read, lines, size):
    text = "\n".join(lines)
    paragraphs = []
    for number, line in enumerate(lines):
        if line.strip() and number and lines[number - 1].strip():
            paragraphs[-1][1]["text"] += "\n" + line
        elif line.strip():
            paragraphs.append((f"a.txt:{number + 1}", {"text": line}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "PART_BYTES", size)
        assert read("a.txt", text, split_by="paragraph") == paragraphs
        by_line = [(f"a.txt:{n}", {"text": line}) for n, line in enumerate(lines, 1) if line.strip()]
        assert read("a.txt", text, split_by="line") == by_line
        assert len(read("a.txt", text)) == 1


def test_a_malformed_line_is_reported_and_the_rest_is_kept(project):
    project.write("data.jsonl", jsonl(sums(2)) + '{"messages": [\n' + jsonl(sums(1, 2)))
    result = project.job().cli("prepare", "--json")
    assert "data.jsonl:3: invalid JSON: Expecting value at column 15" in result.err
    assert json.loads(result.out)["records"] == {
        "read": 4,
        "kept": 3,
        "held_out": 0,
        "dropped": {"invalid JSON": 1},
    }


@pytest.mark.parametrize("order", [["a.jsonl", "b.jsonl"], ["b.jsonl", "a.jsonl"]])
def test_a_file_without_tools_and_one_with_them_load_in_either_order(project, order):
    from tests.support import stock_templates

    project.write("a.jsonl", [chat("q", "a", tools=[])])
    project.write("b.jsonl", [chat("q", "b", tools=[{"name": "f", "parameters": {"type": "object"}}])])
    assert len(project.job(sources=order, chat_template=stock_templates()["qwen2_5"]).inspect()) == 2


def test_stray_quotes_do_not_join_the_rows_of_an_unquoted_tsv(read):
    found = values(read("a.tsv", 'a\tb\n1\t"open\n2\tplain\n3\t12"\n'))
    assert [row["b"] for row in found] == ['"open', "plain", '12"']


def test_a_repeated_header_is_no_record(read):
    assert values(read("a.csv", table(ROWS) * 2)) == ROWS * 2


def test_a_first_line_that_opens_an_array_costs_only_itself(read):
    assert values(read("a.jsonl", "[oops\n" + jsonl(ROWS)))[1:] == ROWS


def test_a_space_after_every_comma_and_lone_carriage_returns_are_no_data(read):
    assert values(read("a.csv", 'a, b\n1, "x, y"\n')) == [{"a": "1", "b": "x, y"}]
    assert values(read("a.csv", "a,b\n1, x\n")) == [{"a": "1", "b": " x"}]
    assert values(read("a.txt", "one\r\rtwo\r", split_by="paragraph")) == [{"text": "one"}, {"text": "two"}]
