"""Nights that train on what is new."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.evaluation.nights import current
from tests.plugins.music.data import tunes
from tests.plugins.retrieval.data import beir, pairs
from tests.plugins.rollouts.data import quiz
from tests.support import chat, sums
from tests.training.runs import interrupt, weights

TRAIN = {"start_from": "current", "replay": 3, "rows_per_step": 2, "lr": 0.01, "device": "cpu"}


def nightly(project, records, train=None, **keys):
    return project.job(records, **{"seq_len": 96, "gate": False, "train": TRAIN | (train or {})} | keys)


def counts(result):
    figures = result if "new_records" in result else result["training"]
    return figures["new_records"], figures["replayed_records"]


def lines_by_fate(job, file="data.jsonl"):
    fates = {}
    for record in job.report("trace", "--record", file)["records"]:
        fates.setdefault(record["fate"], set()).add(int(record["record"].rpartition(":")[2]))
    return fates


def test_each_night_trains_on_the_new_records_and_on_those_that_have_waited_longest(fresh):
    first = nightly(fresh, sums(60)).report("run")
    assert counts(first) == (60, 0)

    status = nightly(fresh, sums(65)).report("status")
    assert "on 5 new and 15 replayed records" in fresh.cli("status").out
    second = fresh.report("run")
    assert counts(status) == counts(second) == (5, 15)
    assert second["training"]["tokens"] < 0.4 * first["training"]["tokens"]
    assert second["records"]["kept"] == 65
    assert json.loads(Path(second["manifest"]).read_text())["choice"]["start"] == status["starts_from"]
    fates = lines_by_fate(fresh)
    assert (len(fates["trained"]), len(fates["not replayed"])) == (20, 45)
    assert fates["trained"] >= set(range(61, 66))
    assert fresh.report("trace", "--step", 1)["records"]

    assert counts(nightly(fresh, sums(70)).report("run")) == (5, 15)
    assert not lines_by_fate(fresh)["trained"] & fates["trained"] & set(range(61))

    again = fresh.report("run")
    assert (again["outcome"], again["model"]) == ("unchanged", current(fresh))
    assert "No record is new" in again["skipped"]
    assert fresh.report("status")["training"] == "nothing"
    nightly(fresh, sums(75)).report("run")
    fresh.report("gc", "--keep", 1)
    nights = fresh.report("history")["runs"]
    assert list(map(counts, nights)) == [(60, 0), *[(5, 15)] * 3]
    assert nights[0]["model"] is None
    assert nights[0]["training"] == first["training"]
    assert "5 new and 15 replayed records" in (fresh.store / "jobs/job/history.html").read_text()
    assert len(lines_by_fate(fresh)["trained"]) == 20


def test_an_edited_record_is_new_and_its_old_version_is_reported_and_never_replayed(fresh):
    nightly(fresh, sums(10), {"replay": 100}).report("run")
    edited = [chat("0+0?", "Nothing."), *sums(9, 1)]
    assert nightly(fresh, edited, {"replay": 100}).report("status")["vanished_records"] == 1
    result = fresh.report("run")
    assert counts(result) == (1, 9)
    assert "has seen 1 record that has since been removed" in Path(result["report"]).read_text()
    assert counts(nightly(fresh, sums(10), {"replay": 0}).report("run")) == (1, 0)  # the edit is undone
    assert fresh.report("run", "--set", "train.full_every=1")["vanished_records"] == 0


def test_status_tells_of_vanished_records_without_building_for_an_ordinary_job(fresh):
    fresh.job(sums(10), seq_len=96, train={"device": "cpu"}).report("run")
    fresh.write("data.jsonl", sums(7))
    assert "has seen 3 records that have since been removed" in fresh.cli("status").out
    assert fresh.report("status")["sources"]["data.jsonl"]["would_build"] == {"parse": 1}


def test_the_records_of_a_refused_night_are_still_new(fresh):
    fresh.write("test.jsonl", sums(10, 500))
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    first = nightly(fresh, sums(30), sources=sources).report("run")
    refused = nightly(fresh, sums(34), sources=sources, gate={"margin": 99}).report("run")
    assert (refused["outcome"], counts(refused), current(fresh)) == ("refused", (4, 12), first["model"])
    assert fresh.report("run")["outcome"] == "unchanged"
    assert counts(nightly(fresh, sums(36), sources=sources).report("run")) == (6, 18)


def test_records_that_the_steps_did_not_reach_are_still_new(fresh):
    assert counts(nightly(fresh, sums(40), {"steps": 2}).report("status")) == counts(
        first := fresh.report("run")
    )
    assert counts(nightly(fresh, sums(40), {"replay": 0}).report("run")) == (40 - counts(first)[0], 0)


def test_a_killed_night_resumes_on_its_own_choice_whatever_has_come_since(fresh, monkeypatch):
    results = []
    for store in ("whole", "killed"):
        fresh.store = fresh.folder / store
        nightly(fresh, sums(30), {"checkpoint_every": 1}).report("run")
        fresh.write("data.jsonl", sums(36))
        if store == "killed":
            interrupt(fresh, monkeypatch, 2)
            fresh.write("data.jsonl", sums(50))
            fresh.report("gc")
            assert counts(fresh.report("status")) == (6, 18)
        results.append(fresh.report("run"))
    assert weights(results[0]) == weights(results[1])
    assert results[1]["records"]["kept"] == 36
    assert counts(fresh.report("run")) == (14, 36)


def test_the_sources_keep_their_weights(fresh):
    def write(count):
        fresh.write("a.jsonl", sums(count, 100))
        fresh.write("b.jsonl", sums(80, 500))
        return nightly(
            fresh, None, sources=[{"path": "a.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 2}]
        )

    write(40).report("run")
    assert counts(write(49).report("run")) == (9, 27)
    assert [len(lines_by_fate(fresh, name)["trained"]) for name in ("a.jsonl", "b.jsonl")] == [12, 24]


def test_min_new_skips_nights_until_enough_has_come(fresh):
    first = nightly(fresh, sums(20), {"min_new": 5}).report("run")
    assert "4 records are new" in nightly(fresh, sums(24), {"min_new": 5}).report("status")["skipped"]
    assert "`train.min_new` is 5, so nothing was trained" in fresh.cli("run").out
    assert (current(fresh), len(fresh.report("history")["runs"])) == (first["model"], 1)
    assert counts(nightly(fresh, sums(25), {"min_new": 5}).report("run")) == (5, 15)
    assert counts(fresh.report("run", "--set", "train.full_every=1")) == (25, 0)


def test_full_every_starts_from_the_base_and_faces_the_gate(fresh):
    fresh.write("test.jsonl", sums(10, 500))
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    results = []
    for night, gate in enumerate([False, False, {"margin": 99}, False, False]):
        results.append(
            nightly(fresh, sums(20 + 2 * night), {"full_every": 2}, sources=sources, gate=gate).report("run")
        )
    assert list(map(counts, results)) == [(20, 0), (2, 6), (24, 0), (4, 12), (28, 0)]
    assert results[2]["outcome"] == "refused"
    assert Path(results[1]["model"]).parent.name in results[2]["gate"]["against"]
    assert fresh.report("run")["outcome"] == "unchanged"


@pytest.mark.parametrize("kind", ["text", "rollouts", "music", "pairs", "collection"])
def test_every_kind_replays(kind, fresh, t5, bert):
    def write(count):
        if kind == "collection":
            groups = pairs(count + 4)
            documents, queries = (
                {f"{n}": str(g[key]) for n, g in enumerate(groups)} for key in ("pos", "query")
            )
            qrels = [f"{n}\t{n}\t1\n" for n in range(count + 4)]
            beir(fresh, documents, queries, train="".join(qrels[4:]), test="".join(qrels[:4]))
            return nightly(fresh, None, kind="retrieval", model=bert, sources=["set"], seq_len=32)
        records, keys = {
            "text": ([{"text": f"{n} is long. " * 20} for n in range(count)], {"kind": "text"}),
            "rollouts": (quiz(count // 2), {"kind": "rollouts"}),
            "music": (tunes(count), {"kind": "music", "model": t5, "seq_len": 64}),
            "pairs": (
                pairs(count, 1),
                {"kind": "retrieval", "model": bert, "batching": "mixed", "seq_len": 32},
            ),
        }[kind]
        return nightly(fresh, records, **keys)

    write(12).report("run")
    result = write(14).cli("run", "--json")
    assert counts(json.loads(result.out)) == (2, 6)
    assert "Suspect records" in Path(json.loads(result.out)["report"]).read_text(), result.err


def test_a_sweep_compares_its_variants_on_the_nights_choice(fresh):
    nightly(fresh, sums(40), holdout=0.3).report("run")
    variants = nightly(fresh, sums(60), holdout=0.3).report("sweep", "--set", "train.replay=0,2")["variants"]
    steps = {each["settings"][0]: each["steps"] for each in variants}
    assert steps["train.replay=0"] < steps["train.replay=2"]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"replay": 3}, "set `start_from: current`"),
        ({"full_every": 3}, "every run is a full one already"),
        (TRAIN | {"replay": -1}, "train.replay"),
        (TRAIN | {"replay": True}, "train.replay"),
    ],
)
def test_keys_that_could_have_no_effect_are_refused(fresh, train, message):
    assert message in fresh.job(sums(3), train=train).refusal()


def test_a_queue_refuses_replay(queued):
    assert "a queue decides by itself" in queued(TRAIN).refusal()


@pytest.mark.parametrize("train", [{}, {"lora": {}}, {"devices": 2, "parallel": "fsdp"}], ids=str)
def test_the_model_keeps_a_share_of_the_update_that_grows_with_the_replayed_share(fresh, train):
    def load(result):
        return load_file(Path(result["model"]) / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]

    start = load(nightly(fresh, sums(24)).report("run"))
    nightly(fresh, sums(26), train)
    whole, kept = (
        load(fresh.report("run", "--no-promote", *flags)) for flags in (["--set", "train.update_share=1"], [])
    )
    assert (whole - start).abs().max() > 1e-3
    torch.testing.assert_close(kept - start, (1 + 6 / 24) / 2 * (whole - start), atol=1e-6, rtol=1e-3)


def test_a_correction_that_was_dropped_as_a_near_duplicate_is_new_once_the_original_is_gone(fresh):
    words = " ".join(f"w{n}" for n in range(80))
    wrong, right, *rest = ({"text": text} for text in (f"{words} yes", f"{words} no", "One.", "Two."))
    keys = {"kind": "text", "dedup": "near"}
    assert counts(nightly(fresh, [wrong, right, *rest], **keys).report("run")) == (3, 0)
    assert counts(nightly(fresh, [right, *rest], **keys).report("run")) == (1, 2)


def test_without_replay_the_share_applies_to_every_run(fresh):
    fresh.job(sums(20), seq_len=96, train={"steps": 2, "lr": 0.01})
    whole, half = (fresh.report("run", "--set", f"train.update_share={share}")["model"] for share in (1, 0.5))
    base, whole, half = (
        load_file(Path(each, "model.safetensors"))["model.norm.weight"] for each in (fresh.model, whole, half)
    )
    assert (whole - base).abs().min() > 0
    assert half.tolist() == pytest.approx(((base + whole) / 2).tolist(), abs=1e-6)
