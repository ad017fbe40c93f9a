"""Input that is too large, too deep, or made to run code."""

import gzip
import io
import json
import sys
import tracemalloc
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.errors import Drop, JobError
from headrace.plugin import Notes, Peek
from headrace.plugin.registry import PluginRef, list_installed
from headrace.plugins.sources import formats
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from tests.plugins.music.data import tune
from tests.plugins.retrieval.data import pairs
from tests.plugins.rollouts.data import quiz
from tests.plugins.sources.test_ordinary_files import workbook
from tests.support import chat, jsonl, sums
from tests.training.runs import interrupt


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "'),
        ("a.json", '[\n{"text": "'),
        ("a.csv", "text\n"),
        ("a.txt", "\n"),
    ],
)
def test_an_endless_record_is_refused_in_bounded_memory(tmp_path, name, start):
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + gzip.compress(b"x" * (1 << 20)) * 4000)
    tracemalloc.start()
    try:
        with pytest.raises(
            JobError, match=rf"{name}:2: the record is larger than `max_record_bytes: 1000000`"
        ):
            list(formats.cut(File(name, tmp_path / name), FileSettings(max_record_bytes="1MB"), Notes()))
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


def zipped(text):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jsonl", text)
    return sink.getvalue()


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.zip", "a.xlsx", "download"])
def test_a_size_limit_names_its_key_and_can_be_raised(fresh, site, name):
    text, rows = jsonl(sums(200)), [["text"], *([f"Row {n}"] for n in range(200))]
    content = {"a.zip": zipped(text), "a.xlsx": workbook(rows)}.get(name) or gzip.compress(text.encode())
    path, key = (
        (site.add("/a.jsonl", text), "download")
        if name == "download"
        else (fresh.write(name, content), "unpacked")
    )
    assert (
        f"`max_{key}_bytes: 5000`" in fresh.job(sources=[{"path": path, f"max_{key}_bytes": "5kB"}]).refusal()
    )
    assert fresh.job(sources=[{"path": path, f"max_{key}_bytes": "1MiB"}]).prepare()["records"]["kept"] == 200


def test_a_deep_record_costs_only_itself(project):
    lines = [
        json.dumps(chat("a", "b"))[:-1] + ', "x": ' + "[" * depth + "]" * depth + "}\n"
        for depth in (150, 10**6)
    ]
    project.write("data.jsonl", jsonl(sums(3)) + "".join(lines))
    assert [drop["reason"] for drop in project.job().drops()] == ["nested too deeply"] * 2
    assert len(project.job(sources=[{"path": "data.jsonl", "max_depth": 200}]).drops()) == 1


@pytest.mark.parametrize(
    "attack",
    ["''.__class__.__mro__[1].__subclasses__()", "messages.append(1)", "cycler.__init__.__globals__.os"],
)
def test_a_template_is_sandboxed(project, attack):
    project.write("t.jinja", "{{ " + attack + " }}")
    assert "is unsafe" in project.job(sums(3), chat_template="t.jinja").refusal()


def test_no_pickle_is_read_from_a_source_or_a_store(fresh, monkeypatch):
    fresh.write("data/a.jsonl", sums(20))
    fresh.write("data/b.pkl", b"cos\ngetcwd\n(tR.")
    fresh.job(
        sources=["data"], seq_len=96, holdout=0.2, dedup="near", train={"steps": 4, "checkpoint_every": 1}
    )
    interrupt(fresh, monkeypatch, 2)
    found = []
    sys.addaudithook(lambda event, details: event == "pickle.find_class" and found.append(details))
    assert "Continuing after step 2" in fresh.cli("run").err
    assert found == []
    assert not [path for path in fresh.store.rglob("*") if path.suffix in (".pt", ".bin", ".pkl", ".npy")]


_CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
_ASKED = chat("a")["messages"]
RECORDS = [
    chat(
        "a",
        {"role": "assistant", "tool_calls": [_CALL]},
        {"role": "tool", "content": "b"},
        "c",
        tools=_TOOLS,
        reward=1,
    ),
    {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "label": True},
    {
        "conversations": [{"from": "human", "value": "<image>"}],
        "chosen": {"from": "gpt", "value": "b"},
        "images": ["a"],
    },
    {
        "calls": [
            {
                "request": {"messages": _ASKED},
                "response": {
                    "choices": [
                        {
                            "message": chat("a", "b")["messages"][1],
                            "logprobs": {"content": [{"token": "b", "logprob": -1, "bytes": [98]}]},
                        }
                    ]
                },
            }
        ],
        "reward": 1,
        "group_rewards": [1, 0],
    },
    {
        "responses_create_params": {"input": _ASKED},
        "response": {"output": [{"type": "function_call", "name": "f", "arguments": "{}"}]},
    },
    {"text": "a"},
    pairs(1, 1, pos_scores=[1], neg_scores=[0], type="normal", batch_size=2)[0],
    quiz(1)[0],
    tune(accomps=[tune()["example"]], metre="3/4", tempo=90),
]
_SCALARS = st.sampled_from(
    [None, True, -1, 0.5, 10**400, float("nan"), float("inf"), "", "[", '[{"role": 1}]', "user", "²"]
)
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "role"]), inner)
    ),
    max_leaves=4,
)


@st.composite
def corrupted(draw, value):
    """Return a copy of `value` with one value somewhere inside it replaced."""
    if not (isinstance(value, dict | list) and value) or not draw(st.integers(0, 5)):
        return draw(_VALUES)
    key, copy = (
        draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))),
        value.copy(),
    )
    copy[key] = draw(corrupted(value[key]))
    return copy


@pytest.mark.parametrize("name", list_installed("kind"))
@given(st.lists(st.sampled_from(RECORDS).flatmap(corrupted), min_size=5, max_size=5))
def test_any_record_is_parsed_or_refused_with_a_reason(name, records):
    kind = PluginRef("kind", name).plugin
    for raw in records:
        with suppress(Drop):
            assert isinstance(kind.identity(kind.parse(raw, kind.Options(), Notes())), bytes)
    guess = kind.recognise(Peek("a.jsonl", records))
    assert guess is None or guess.model


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=3))
def test_a_corrupt_workbook_gives_records_or_a_clear_error(tmp_path_factory, changes):
    data, path = bytearray(workbook([["text"], ["One"]])), tmp_path_factory.getbasetemp() / "corrupt.xlsx"
    for place, byte in changes:
        data[place % len(data)] = byte
    path.write_bytes(data)
    with suppress(JobError):
        pieces = formats.cut(File(path.name, path), FileSettings(), Notes())
        assert [raw for _, piece in pieces for _, raw in formats.read(piece)] == [{"text": "One"}]


def test_a_workbook_that_has_lost_a_sheet_is_refused(tmp_path):
    (path := tmp_path / "a.xlsx").write_bytes(
        workbook([["text"], ["One"]]).replace(b"sheet2.xml", b"sheet9.xml")
    )
    with pytest.raises(JobError, match="its sheet 'Sheet1' is missing"):
        list(formats.cut(File(path.name, path), FileSettings(), Notes()))
