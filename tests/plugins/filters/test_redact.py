"""`filters: [redact]` in a job: what reaches the model, and that nothing else reaches the store."""

import io
import json
import os
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.cli.main import main
from headrace.job.file import load_job
from headrace.job.named_files import find_named_files
from tests import tiny
from tests.erasure.traces import holders
from tests.plugins.retrieval.data import beir
from tests.plugins.rollouts.data import quiz, rollout, write
from tests.support import chat, jsonl, stock_templates, sums
from tests.training.runs import interrupt

EMAIL = "zoe.quill@example.org"
PERSONAL = chat(f"I am {EMAIL}.", f"Hello {EMAIL.upper()}, or bo@example.org.")
TRAIN = {"steps": 3, "rows_per_step": 2, "max_new_tokens": 4, "checkpoint_every": 1, "device": "cpu"}


def redacting(project, records=None, options=None, **keys):
    return project.job(records, **{"filters": [{"use": "redact", **(options or {})}], "seq_len": 128} | keys)


def test_a_night_leaves_no_value_in_the_store_the_report_or_prefect(fresh, client):
    fresh.write("test.jsonl", [chat(f"Write to {EMAIL}", EMAIL, author=EMAIL), *sums(2, 100)])
    broken = (
        jsonl([PERSONAL, {"messages": EMAIL}, {EMAIL: 1, **sums(1, 50)[0]}, *sums(9)]) + f'{{"a": "{EMAIL}\n'
    )
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    result = redacting(fresh, broken, sources=sources, scorers=["exact_match"], train=TRAIN).report(
        "run", direct=False
    )
    assert fresh.trained()[0] == ["Hello [EMAIL_1], or [EMAIL_2].<|im_end|>"]
    assert (result["notes"]["redacted: email"], sum(result["records"]["dropped"].values())) == (5, 2)
    assert "[EMAIL_1]" in Path(result["report"]).read_text()
    assert holders(EMAIL, fresh.store, Path(os.environ["PREFECT_HOME"])) == []
    assert fresh.prepare()["parts"]["built"] == 0
    assert find_named_files(load_job(fresh.file)).sources == []


def test_tool_arguments_results_and_reasoning_share_their_placeholders(project):
    call = {"id": "1", "function": {"name": "find", "arguments": json.dumps({"card": 4111111111111111})}}
    record = chat(
        "Card 4111 1111 1111 1111",
        {"role": "assistant", "reasoning_content": f"Ask {EMAIL}", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps({"owner": EMAIL})},
        "Done.",
    )
    redacting(project, [record], chat_template=stock_templates()["qwen3"], seq_len=512)
    text = tiny.smol_tokenizer().decode(project.ids()[0])
    assert (text.count("[CARD_1]"), text.count("[EMAIL_1]"), "4111" in text) == (2, 2, False)


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet", "txt"])
def test_every_format_is_redacted_and_keeps_its_lines(fresh, suffix):
    texts = ["Plain.", f"Ask {EMAIL} now.", "Plain."]
    rows, sink = [{"text": text} for text in texts], io.BytesIO()
    pq.write_table(pa.table({"text": pa.array(texts).dictionary_encode()}), sink)
    contents = {"csv": "\n".join(["text", *texts]), "json": json.dumps(rows), "txt": "\n".join(texts)}
    fresh.write(f"data.{suffix}", contents.get(suffix, sink.getvalue()))
    keys = {"kind": "text", "sources": [{"path": f"data.{suffix}", "split_by": "line"}]}
    assert "Ask [EMAIL_1] now." in redacting(fresh, **keys).texts()["train"][1]
    drops = fresh.drops()
    assert holders(EMAIL, fresh.store) == []
    assert fresh.job(**keys).drops() == drops != []


@pytest.mark.parametrize("corpus", ["jsonl", "tsv"])
def test_a_collection_is_redacted_before_it_is_joined(fresh, bert, corpus):
    documents = {"415-555-2671": f"about {EMAIL}", "b": "about rivers"}
    beir(fresh, documents, {"q": f"who is {EMAIL}", "r": "rivers"}, train="q\t415-555-2671\t1\nr\tb\t1\n")
    if corpus == "tsv":
        (fresh.folder / "set/corpus.jsonl").unlink()
        fresh.write("set/corpus.tsv", "".join(f"{key}\t{text}\n" for key, text in documents.items()))
    samples = redacting(fresh, kind="retrieval", model=bert, sources=["set"], seq_len=32).inspect()
    assert [["email" in text for text in each["trained"]] for each in samples] == [
        [True, True],
        [False, False],
    ]
    assert holders(EMAIL, fresh.store) == []


def test_a_rollout_loses_the_tokens_that_spell_a_value_also_from_a_queue(queued, database):
    ids = tiny.small_tokenizer().encode(f"{EMAIL}<|im_end|>", add_special_tokens=False)
    reply = {"content": EMAIL, "token_ids": ids, "logprobs": [-1.0] * len(ids)}
    write(database, [rollout("0+0?", reply, 1, group=0), *quiz(2)])
    job = queued({"steps": None})
    rounds = job.report("run", "--set", "filters=[redact]")["rounds"]
    assert (rounds["records"]["kept"], rounds["notes"]["redacted: email"]) == (5, 1)
    assert holders(EMAIL, job.store) == []


def test_groups_and_where_go_by_the_values_that_were_written(fresh):
    records = [record | {"user": f"u{n // 2}@example.org"} for n, record in enumerate(sums(40))]
    source = {"path": "data.jsonl", "fields": {"group": "user"}, "where": {"user": {"not": "u0@example.org"}}}
    splits = [each["split"] for each in redacting(fresh, records, sources=[source], holdout=0.5).inspect()]
    assert (len(splits), splits[::2] == splits[1::2], len(set(splits))) == (38, True, 2)
    source["where"] = {"user": "u0@example.org"}
    assert (
        "data.jsonl:1: `where` asks for a value that is redacted"
        in redacting(fresh, sources=[source]).refusal()
    )
    assert (
        redacting(fresh, None, {"allow": ["u0@example.org"]}, sources=[source]).prepare()["records"]["kept"]
        == 2
    )


def test_drop_leaves_the_record_out_as_does_a_value_that_only_a_converter_shows(fresh):
    (drop,) = redacting(fresh, [PERSONAL, *sums(2)], {"drop": True}).drops()
    assert (drop["record"], drop["reason"], drop["detail"]) == ("data.jsonl:1", "personal data", "email")
    fresh.write(
        "own.py",
        "from headrace.plugin import Converter\n"
        "class Reverse(Converter):\n    def convert(self, raw):\n        yield {'text': raw['text'][::-1]}\n",
    )
    source = {"path": "data.jsonl", "converter": "own:Reverse"}
    (drop,) = redacting(fresh, [{"text": "Plain."}, {"text": "9.311.0.302"}], sources=[source]).drops()
    assert "only after the converter" in drop["detail"]
    assert holders(EMAIL, fresh.store) == []


@pytest.mark.parametrize("keeps", [False, True])
def test_a_download_with_personal_data_is_kept_only_on_request(fresh, site, keeps):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("a.jsonl", jsonl([PERSONAL]))
    sources = [site.add("/a.zip", sink.getvalue()), site.add("/b.jsonl", jsonl(sums(2)))]
    result = redacting(fresh, None, {"keep_downloads": keeps}, sources=sources).cli("prepare")
    assert ("stays in the store's downloads" if keeps else "fetched anew each time") in result.err
    assert {Path(name).relative_to(fresh.store).parts[0] for name in holders(EMAIL, fresh.store)} == (
        {"downloads", "unpacked"} if keeps else set()
    )
    assert len(list(fresh.store.glob("downloads/*"))) == 1 + keeps


def test_workers_redact_only_the_parts_that_have_changed(growing, monkeypatch):
    flags = ["--set", "filters=[redact]"]
    growing.prepare(*flags, "--workers", 2)
    growing.write("d/b.jsonl", [PERSONAL])
    seen = []
    monkeypatch.setattr(
        "headrace.plugins.filters.redactor.Redactor.filter", lambda _, raw, __: seen.append(raw) or raw
    )
    growing.prepare(*flags)
    assert PERSONAL in seen
    assert len(seen) < 20


def test_a_filtered_run_that_was_killed_is_not_taken_for_withdrawn(fresh, monkeypatch):
    fresh.write(
        "own.py",
        "from headrace.plugin import Filter\n"
        "class Loud(Filter):\n    def filter(self, record):\n        return record.map_strings(str.upper)\n",
    )
    interrupt(
        fresh.job([PERSONAL, *sums(9)], filters=["own:Loud", "redact"], seq_len=96, train=TRAIN),
        monkeypatch,
        2,
    )
    assert fresh.report("run")["outcome"] == "promoted"


def test_erase_finds_a_record_by_a_value_that_only_its_source_has(fresh):
    redacting(fresh, [PERSONAL, *sums(4)], train=TRAIN).report("run")
    result = fresh.report("erase", "--match", EMAIL, "--yes")
    assert (len(result["records"]), len(result["runs"])) == (1, 1)
    assert holders("[EMAIL_1]", fresh.store) == []


def test_init_counts_suggests_and_stores_nothing(fresh, capfd):
    data = fresh.write("data.jsonl", [PERSONAL, chat("Call +1 415 555 2671", "Yes."), *sums(30)])
    assert main(["init", str(data), "--out", str(fresh.file), "--model", str(fresh.model), "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert result["personal_data"] == {"records": 2, "email": 2, "phone": 1}
    assert any("`filters: [redact]`" in remark for remark in result["remarks"])
    assert ("filters" in result["keys"], holders(EMAIL, fresh.store)) == (False, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": ["emails"]}, "filters"),
        ({"types": []}, "nothing would be redacted"),
        ({"patterns": {"id": "("}}, "is no regular expression"),
        ({"patterns": {"id": "a*"}}, "matches the empty text"),
        ({"regions": ["UK"]}, "'UK' is not the two-letter code"),
    ],
)
def test_bad_options_are_refused(fresh, options, message):
    assert message in redacting(fresh, sums(2), options).refusal()


def test_a_model_that_finds_no_people_is_refused(fresh, bert):
    assert "has no label for people" in redacting(fresh, sums(2), {"names": str(bert)}).refusal()
