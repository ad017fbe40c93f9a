import csv
import io
import json
import signal
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from headrace.job.carried import save_copy
from headrace.store import Store
from tests.erasure.traces import holders, read_files
from tests.evaluation.nights import current, poems
from tests.flows.test_replay import counts, nightly
from tests.plugins.music.data import midi, track
from tests.plugins.retrieval.data import beir, pairs
from tests.plugins.rollouts.data import quiz, rollout, write
from tests.support import Project, chat, jsonl, sums
from tests.training.runs import interrupt

MARKER = "ZQXJKV7391"
PLANTED = chat(f"Who is {MARKER}?", f"{MARKER} lives here.")


def run_of(result):
    return result["model"].split("/")[-2]


def erase(job, *flags):
    return job.report("erase", "--match", MARKER, "--yes", *flags)


def kept_runs(job):
    return {night["run"]: night["started_from"] for night in job.report("history")["runs"] if night["model"]}


def scored(job, records, train=None, **keys):
    job.write("test.jsonl", sums(12, 500))
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    return nightly(job, records, {"max_new_tokens": 4} | (train or {}), **{"sources": sources} | keys)


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_after_three_nights_an_erasure_and_a_run_nothing_is_left_of_a_record(fresh, place, request):
    roots = [fresh.store]
    if place == "s3":
        fresh.store = request.getfixturevalue("bucket")
        roots = [fresh.store, fresh.folder / "cache"]
    keys = {"scorers": ["exact_match"], "export": [{"use": "copy", "path": "out"}]}
    data = [*sums(20), PLANTED, *sums(9, 20)]
    nights = [run_of(scored(fresh, data[:count], **keys).report("run")) for count in (20, 25, 30)]
    assert len(holders(MARKER, *roots)) > 5
    written, files = (fresh.folder / "data.jsonl").read_bytes(), read_files(roots[0]).keys()

    listed = fresh.report("erase", "--match", MARKER.lower())
    assert [(each["record"], each["present"]) for each in listed["records"]] == [("data.jsonl:21", True)]
    assert (listed["runs"], listed["erased"], list(listed["exports"])) == (nights[1:], False, ["copy"])
    assert read_files(roots[0]).keys() == files

    erased = erase(fresh)
    assert (erased["runs"], erased["deleted_runs"], erased["remaining"]) == (nights[1:], nights[1:2], [])
    assert holders(MARKER, *roots) == []
    assert "erased records" in fresh.refusal("promote", nights[1])
    status = fresh.report("status")
    assert (status["starts_from"], counts(status)) == (nights[0], (9, 20))
    assert "has learnt from erased records" in status["notices"][0]

    result = fresh.report("run")
    assert (result["promoted"], counts(result), result["notices"]) == (True, (9, 20), [])
    assert (result["records"]["dropped"], result["exports"][0]["new"]) == ({"erased": 1}, True)
    assert kept_runs(fresh) == {nights[0]: None, run_of(result): nights[0]}
    assert not [name for name in read_files(roots[0]) if f"/runs/{nights[2]}/" in name]
    assert holders(MARKER, *roots) == []
    assert (fresh.folder / "data.jsonl").read_bytes() == written
    if place == "s3":  # only the models that remain may be in this machine's cache
        assert len(list(roots[1].glob("folders/*"))) <= 2
    again = erase(fresh)
    assert (again["receipt"], again["exported_runs"], list(again["exports"])) == (
        erased["receipt"],
        nights[1:],
        ["copy"],
    )


def test_a_stale_export_in_another_layout_cannot_bring_a_record_back(fresh):
    nightly(fresh, [*sums(5), PLANTED]).report("run")
    receipt = json.loads(
        Path(fresh.report("erase", "--record", "data.jsonl:6", "--yes")["receipt"]).read_text()
    )
    assert (receipt["records"], len(receipt["runs"]), bool(receipt["completed"])) == (1, 1, True)
    assert "data.jsonl" not in str(receipt)
    table = io.StringIO()
    rows = [[n, *(m["content"] for m in record["messages"])] for n, record in enumerate([PLANTED, *sums(5)])]
    csv.writer(table).writerows([["id", "prompt", "completion"], *rows])
    fresh.write("old.csv", table.getvalue())
    result = nightly(fresh, None, sources=["old.csv"]).report("run")
    assert (result["records"]["dropped"], counts(result)) == ({"erased": 1}, (5, 0))
    assert kept_runs(fresh) == {run_of(result): None}
    assert holders(MARKER, fresh.store) == []


def test_a_record_that_has_left_its_source_is_found_by_a_key_that_was_never_read(fresh):
    first = nightly(fresh, [chat("Hello?", "Hi.", user=MARKER), *sums(8)]).report("run")
    second = nightly(fresh, sums(10)).report("run")
    fresh.report("gc")
    result = erase(fresh)
    assert [(each["record"], each["present"]) for each in result["records"]] == [("data.jsonl:1", False)]
    assert result["runs"] == [run_of(first), run_of(second)]
    assert counts(fresh.report("run")) == (10, 0)
    assert holders(MARKER, fresh.store) == []


def test_a_record_whose_text_gc_has_freed_is_reported_and_can_be_named_by_an_old_export(fresh):
    for records in ([PLANTED, *sums(4)], sums(6), sums(8), sums(10), sums(12)):
        nightly(fresh, records).report("run")
    fresh.report("gc", "--keep", 1)
    result = fresh.report("erase", "--match", MARKER)
    assert (result["records"], result["lost_records"]) == ([], 1)
    fresh.write("old.jsonl", [PLANTED, chat("Long deleted", "Yes.")])
    assert Path(current(fresh)).parent.name in erase(fresh, "--also", fresh.folder / "old.jsonl")["runs"]
    assert holders("Long deleted", fresh.store) == []
    assert counts(fresh.report("run")) == (12, 0)


def test_held_out_invalid_and_unreadable_records_go_and_mark_no_model(fresh):
    train = {"eval_every": 2}
    scored(fresh, jsonl([*sums(12), {"messages": MARKER}]) + f'{{"{MARKER}\n', train, scorers=["exact_match"])
    fresh.write("test.jsonl", [chat("What is it?", MARKER), *sums(4, 500)])
    first = fresh.report("run")
    assert len(holders(MARKER, fresh.store)) > 8
    result = erase(fresh)
    assert [each["record"] for each in result["records"]] == [
        "data.jsonl:13",
        "data.jsonl:14",
        "test.jsonl:1",
    ]
    assert (result["runs"], holders(MARKER, fresh.store)) == ([], [])
    assert "<h2>Training</h2>" in Path(first["report"]).read_text()
    after = fresh.report("run")
    assert (after["model"], after["records"]["dropped"]) == (first["model"], {"erased": 2, "invalid JSON": 1})
    assert holders(MARKER, fresh.store) == []


def test_the_new_model_need_not_beat_a_marked_one_but_must_not_be_plainly_worse(fresh):
    marked = scored(fresh, [PLANTED, *sums(40)], {"epochs": 4}).report("run")
    erase(fresh)
    gate = {"margin": 99, "significant": True}
    ruined = scored(fresh, poems(10), gate=gate).report("run")
    assert (ruined["outcome"], current(fresh)) == ("refused", marked["model"])
    assert "plainly worse" in ruined["verdict"]
    assert "has learnt from erased records" in ruined["notices"][0]
    sound = scored(fresh, sums(40), {"epochs": 5}, gate=gate).report("run")
    assert sound["outcome"] == "promoted"
    assert not Path(marked["model"]).parent.exists()
    assert scored(fresh, sums(44), gate=gate).report("run")["outcome"] == "refused"  # the gate is whole again


def test_a_run_that_was_refused_before_the_erasure_is_judged_again(fresh):
    train = {"start_from": "base", "replay": None, "epochs": 3}
    scored(fresh, [PLANTED, *sums(20)], train).report("run")
    refused = scored(fresh, sums(30), train, gate={"margin": 99}).report("run")
    erase(fresh)
    assert (refused["outcome"], fresh.report("run")["outcome"]) == ("refused", "promoted")
    assert current(fresh) == refused["model"]


def test_the_clean_ancestor_returns_if_it_has_learnt_all_that_is_left(fresh):
    first = scored(fresh, sums(20)).report("run")
    scored(fresh, [*sums(20), PLANTED]).report("run")
    erase(fresh)
    assert fresh.report("run")["outcome"] == "promoted"
    assert (current(fresh), list(kept_runs(fresh))) == (first["model"], [run_of(first)])


def test_an_unfinished_run_is_not_resumed(fresh, monkeypatch):
    interrupt(nightly(fresh, [PLANTED, *sums(20)], {"checkpoint_every": 1}), monkeypatch, 2)
    (unfinished,) = erase(fresh)["deleted_runs"]
    result = fresh.report("run")
    assert (run_of(result) != unfinished, counts(result)) == (True, (20, 0))
    assert holders(MARKER, fresh.store) == []


@pytest.mark.parametrize("runs_between", [False, True])
@pytest.mark.parametrize("step", ["remove_carried", "_prepare_again", "collect_garbage"])
def test_an_erasure_that_was_killed_can_be_repeated(fresh, monkeypatch, step, runs_between):
    for records in (sums(6), [*sums(8), PLANTED], sums(10)):
        nightly(fresh, records).report("run")

    def kill(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(f"headrace.flows.erase.{step}", kill)
        assert fresh.cli("erase", "--match", MARKER, "--yes").code == 130
    if runs_between:
        assert "An erasure was cut short" in fresh.report("run")["notices"][0]
    assert erase(fresh)["erased"]
    assert fresh.report("run")["notices"] == []
    assert (holders(MARKER, fresh.store), len(kept_runs(fresh))) == ([], 2)


def test_while_another_command_works_the_records_are_only_blocked(fresh):
    nightly(fresh, [PLANTED, *sums(4)]).prepare()
    with Store.create(fresh.store).protect_from_gc():
        assert "not yet removed" in fresh.cli("erase", "--match", MARKER, "--yes").err
    assert fresh.prepare()["records"]["dropped"] == {"erased": 1}
    erase(fresh)
    assert holders(MARKER, fresh.store) == []


def test_another_job_is_named_and_keeps_its_data_until_it_is_erased_too(fresh):
    nightly(fresh, [PLANTED, *sums(4)]).report("run")
    other = Project(fresh.folder / "other", fresh.store, fresh.model)
    other.write("data.jsonl", [*sums(3, 50), PLANTED])
    nightly(other, None, name="other").report("run")
    result = erase(fresh)
    assert (result["jobs"], bool(result["remaining"])) == (["other"], True)
    assert other.report("trace", "--record", "data.jsonl:4")["records"][0]["fate"] == "trained"
    assert erase(other)["remaining"] == holders(MARKER, fresh.store) == []


def test_downloads_and_the_copy_of_a_deployment_go_too(fresh, site):
    url = site.add("/data.jsonl", jsonl([PLANTED, *sums(4)]))
    fresh.write("more.jsonl", [PLANTED | {"id": 2}, *sums(2, 50)])
    nightly(fresh, None, sources=[url, "more.jsonl"]).report("run")
    copy = save_copy(fresh.store, fresh.folder, {"more.jsonl": fresh.folder / "more.jsonl"})
    result = fresh.report("erase", "--record", "more.jsonl:1", "--yes")
    assert [each["record"] for each in result["records"]] == [f"{url}:1", "more.jsonl:1"]
    assert (result["deployments"], holders(MARKER, fresh.store)) == ([copy], [])
    for command in ("status", "run"):
        fresh.report(command)
        assert holders(MARKER, fresh.store) == []


@pytest.mark.parametrize("is_judged", [True, False])
def test_a_document_leaves_a_collection_even_if_it_was_only_a_mined_negative(fresh, bert, is_judged):
    marker, groups = MARKER.lower(), pairs(12)
    documents, queries = (
        {f"{n}": str(group[key]) for n, group in enumerate(groups)} for key in ("pos", "query")
    )
    documents["5" if is_judged else "99"] = f"about {marker} river"
    qrels = [f"{n}\t{n}\t1\n" for n in range(12)]
    beir(fresh, documents, queries, train="".join(qrels[4:]), test="".join(qrels[:4]))
    source = {"path": "set", "mine": {"model": str(bert)}}
    first = nightly(fresh, None, kind="retrieval", model=bert, sources=[source], seq_len=32).report("run")
    tokenizer = AutoTokenizer.from_pretrained(bert)
    assert holders(marker, fresh.store, tokenizer=tokenizer)
    assert erase(fresh)["runs"] == [run_of(first)]
    result = fresh.report("run")
    assert (counts(result), result["notes"]["erased records that the source still holds"]) == (
        (8 - is_judged, 0),
        1,
    )
    assert holders(marker, fresh.store, tokenizer=tokenizer) == []


def test_a_midi_file_is_erased_by_its_name(fresh, t5):
    for pitch in range(50, 54):
        fresh.write(f"songs/{pitch}.mid", midi(track(MARKER if pitch == 51 else "lead", pitch)))
    nightly(fresh, None, kind="music", model=t5, sources=["songs"], seq_len=64).report("run")
    assert len(fresh.report("erase", "--record", "51.mid", "--yes")["runs"]) == 1
    assert (counts(fresh.report("run")), holders(MARKER, fresh.store)) == ((3, 0), [])


def test_a_record_that_a_queue_has_given_is_found_in_its_round(queued, database):
    write(database, [rollout("0+0?", MARKER, 1, group=0), *quiz(2)])
    job = queued({"steps": None, "start_from": "current"})
    first = job.report("run")
    assert erase(job)["runs"] == [run_of(first)]
    write(database, quiz(2, 10))
    second = job.report("run")
    assert (kept_runs(job), holders(MARKER, job.store)) == ({run_of(second): None}, [])


def test_the_artifacts_that_show_samples_are_deleted(fresh, client):
    def shown():
        return [
            each.key
            for each in client.read_artifacts(limit=200, sort="CREATED_DESC")
            if MARKER in str(each.data)
        ]

    nightly(fresh, [PLANTED, *sums(4)], name="erasing").report("prepare", direct=False)
    assert shown() == ["erasing-samples"]
    assert fresh.report("erase", "--match", MARKER, "--yes", direct=False)["artifacts"] == 1
    assert shown() == []


def test_a_bad_request_is_refused_and_one_without_a_match_changes_nothing(fresh):
    report = Path(nightly(fresh, sums(4)).report("run")["report"])
    page = report.read_text()
    assert "--match TEXT or --record" in fresh.refusal("erase")
    assert "no erasure to finish" in fresh.cli("erase", "--yes").out
    assert not fresh.report("erase", "--match", "LlamaForCausalLM", "--yes")["erased"]  # it is in config.json
    assert "at least 3 characters" in fresh.refusal("erase", "--match", " ")
    assert "no record starts at data.jsonl:9" in fresh.refusal("erase", "--record", "data.jsonl:9")
    assert "is no file that was read" in fresh.refusal("erase", "--record", "other.jsonl:1")
    assert fresh.cli("erase", "--match", MARKER, "--yes").out == "No record matches.\n"
    assert (report.read_text(), list(fresh.store.glob("jobs/*/erasures"))) == (page, [])


def test_a_repeated_command_does_not_erase_the_record_that_has_moved_to_the_line(fresh, monkeypatch):
    nightly(fresh, [PLANTED, *sums(4)]).report("run")
    with monkeypatch.context() as patch:
        patch.setattr("headrace.flows.erase._prepare_again", lambda _: signal.raise_signal(signal.SIGINT))
        assert fresh.cli("erase", "--record", "data.jsonl:1", "--yes").code == 130
    fresh.write("data.jsonl", sums(4))
    assert fresh.report("erase", "--record", "data.jsonl:1", "--yes")["erased"]
    assert "now names another record" in fresh.refusal("erase", "--record", "data.jsonl:1", "--yes")
    assert (counts(fresh.report("run")), holders(MARKER, fresh.store)) == ((4, 0), [])


def test_an_unreadable_line_goes_even_if_it_is_the_only_match(fresh):
    nightly(fresh, jsonl(sums(4)) + f'{{"{MARKER}\n').report("run")
    assert erase(fresh)["remaining"] == holders(MARKER, fresh.store) == []


def test_a_key_that_was_blanked_in_the_source_still_finds_its_record(fresh):
    for user in (MARKER, "anonymous"):
        first = nightly(fresh, [chat("Hello?", "Hi.", user=user), *sums(4)]).report("run")
    assert (erase(fresh)["runs"], holders(MARKER, fresh.store)) == ([run_of(first)], [])


def test_a_table_keeps_its_times_and_bytes(fresh):
    cells = {"day": date(2026, 1, 2), "cost": Decimal("1.5"), "blob": b"\xff", "took": timedelta(seconds=3)}
    rows = [{"text": text, **cells} for text in (MARKER, "ann@example.org", "Plain.")]
    table = pa.Table.from_pylist(rows).append_column("at", pa.array([1, 2, 3], pa.timestamp("ns")))
    pq.write_table(table, fresh.folder / "data.parquet")
    fresh.write(
        "own.py",
        "from headrace.plugin import Converter\n"
        "class Dated(Converter):\n    def convert(self, raw):\n"
        "        yield {'text': f\"{raw['text']} {raw['day'].day} {raw['cost'] * 2} {raw['blob'][0]}\"}\n",
    )
    source = {"path": "data.parquet", "converter": "own:Dated"}
    nightly(fresh, None, kind="text", sources=[source], filters=["redact"]).prepare()
    assert [each["record"] for each in erase(fresh)["records"]] == ["data.parquet#1"]
    assert [text.partition("<")[0] for text in fresh.texts()["train"]] == [
        "[EMAIL_1] 2 3.0 255",
        "Plain. 2 3.0 255",
    ]


def test_a_job_that_is_built_on_a_marked_model_is_marked_and_waits_for_a_clean_one(fresh):
    nightly(fresh, [PLANTED, *sums(4)]).report("run")
    other = Project(fresh.folder / "other", fresh.store, fresh.store / "jobs/job/current")
    other.write("data.jsonl", sums(4, 50))
    built = nightly(other, None, name="other").report("run")
    assert erase(fresh)["jobs"] == ["other"]
    assert "has learnt from erased records" in other.report("status")["notices"][0]
    assert "Run its job to replace it" in other.refusal("run")
    fresh.report("run")
    assert (other.report("run")["promoted"], Path(built["model"]).exists()) == (True, False)


def test_a_run_that_another_job_shares_is_left_to_it(fresh):
    train = {"start_from": "base", "replay": None}
    shared = nightly(fresh, [PLANTED, *sums(4)], train).report("run")
    assert fresh.report("run", "--set", "name=other")["model"] == shared["model"]
    fresh.report("run", "--set", "name=other", "--set", "seed=1")
    erase(fresh)
    fresh.report("run")
    assert Path(shared["model"]).exists()
    assert run_of(shared) in erase(fresh, "--set", "name=other")["deleted_runs"]


def test_a_number_matches_however_it_is_grouped_and_a_text_without_a_match_is_named(fresh):
    nightly(fresh, [chat("Ring 415-555-2671", "Yes."), *sums(2)])
    found = fresh.report("erase", "--match", "(415) 555 2671", "--match", "a typo")
    assert ([each["record"] for each in found["records"]], found["unmatched"]) == (
        ["data.jsonl:1"],
        ["a typo"],
    )
