"""The same data, saved as people and spreadsheets save it, gives the same samples."""

import csv
import io
import json

import openpyxl
import pytest

from tests.plugins.music.data import midi, track
from tests.plugins.retrieval.data import beir
from tests.support import chat


def delimited(rows, delimiter=",", end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book, sink = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append([int(cell) if cell.isdecimal() else cell for cell in row])
    book.save(sink)
    return sink.getvalue()


def titled(rows):
    return [["Export of 3 March"], [], *rows]


def objects(rows):
    return [
        {k: int(v) if v.isdecimal() else v for k, v in zip(rows[0], row, strict=True)} for row in rows[1:]
    ]


WAYS = {
    "bom": (".csv", lambda rows: delimited(rows).encode("utf-8-sig")),
    "utf-16 and tabs": (".csv", lambda rows: delimited(rows, "\t", "\r\n").encode("utf-16")),
    "windows-1252 and semicolons": (".csv", lambda rows: delimited(rows, ";", "\r\n").encode("cp1252")),
    "stated separator": (".csv", lambda rows: "sep=;\n" + delimited(rows, ";")),
    "blank rows": (
        ".csv",
        lambda rows: delimited([each for row in rows for each in (row, [""] * len(row), [])]),
    ),
    "title rows": (".csv", lambda rows: delimited(titled(rows))),
    "headers": (
        ".csv",
        lambda rows: delimited([[f" {name.replace('-', ' ').title()} " for name in rows[0]], *rows[1:]]),
    ),
    "workbook": (".xlsx", lambda rows: workbook(titled(rows))),
    "array named jsonl": (".jsonl", lambda rows: json.dumps(objects(rows), indent=1)),
    "lines named json": (
        ".json",
        lambda rows: "\r\n\r\n".join(map(json.dumps, objects(rows))).encode("utf-16"),
    ),
    "wrapped": (
        ".json",
        lambda rows: json.dumps({"data": objects(rows)}, ensure_ascii=False).encode("cp1252"),
    ),
}
ways = pytest.mark.parametrize(("suffix", "save"), WAYS.values(), ids=WAYS)


@ways
def test_records(project, suffix, save):
    project.write(
        f"a{suffix}", save([["prompt", "completion"], ["Café; or, tea?", 'A "café".'], ["6 x 7?", "42"]])
    )
    assert project.job(sources=[f"a{suffix}"]).trained() == [['A "café".<|im_end|>'], ["42<|im_end|>"]]


@ways
def test_qrels(search, suffix, save):
    beir(search, {"7": "mill", "é": "wheel"}, {"1": "grinds", "2": "turns"})
    search.write(
        f"set/qrels/train{suffix}",
        save([["query-id", "corpus-id", "score"], ["1", "7", "1"], ["2", "é", "2"]]),
    )
    assert [(each["query"][6:-6], [each["positives"][0][6:-6]]) for each in search.inspect()] == [
        ("grinds", ["mill"]),
        ("turns", ["wheel"]),
    ]
    assert not search.drops()


@ways
def test_sidecars(music, suffix, save):
    music.write("set/007.mid", midi(track("a", 60)))
    music.write(f"about{suffix}", save([["file", "description"], ["7", "Café; waltz, slow"]]))
    music.job(sources=[{"path": "set", "sidecar": f"about{suffix}"}])
    assert [each["description"] for each in music.inspect()] == ["Café; waltz, slow"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_job_files(project, encoding):
    project.write("café.jsonl", [chat("Hi", "Ho")])
    project.write(
        "job.yaml", f"kind: chat\r\n\r\nmodel: {project.model}\r\nsources: [café.jsonl]\r\n".encode(encoding)
    )
    assert project.trained() == [["Ho<|im_end|>"]]


def test_keys_and_roles_in_another_case(project):
    untidy = {"Messages": [{"Role": " USER", "Content": 1}, {"ROLE": "Assistant ", "content": "Ho"}]}
    assert project.job([untidy]).ids() == project.job([chat("1", "Ho")]).ids()


def test_what_is_ambiguous_names_its_cause(project):
    project.write("a.xlsx", workbook([["text"], ["One"]], [["text"], ["Two"]]))
    assert (
        "several sheets. Give the source a `sheet`: Sheet1, Sheet2"
        in project.job(sources=["a.xlsx"]).refusal()
    )
    assert project.job(sources=[{"path": "a.xlsx", "sheet": "Sheet2"}]).trained()[0][0].endswith("<|im_end|>")
    project.write("a.csv", "Text,text\n1,2\n")
    assert "a.csv:1: the header has two columns named 'text'" in project.job(sources=["a.csv"]).refusal()
