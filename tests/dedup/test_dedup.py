"""Near duplicates, and overlap with held-out and excluded data."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.dedup.word_hashes import WordHashes
from tests.plugins.retrieval.data import pairs
from tests.support import chat, jsonl, real, stock_templates


def words(seed, count=60):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(5000)}" for _ in range(count))


def chats(count, start=0):
    return [chat(words(f"q{n}"), words(f"a{n}")) for n in range(start, start + count)]


def dropped(job):
    return [(drop["record"], drop["reason"], drop["detail"].rpartition(" ")[2]) for drop in job.drops()]


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=8), max_size=5), st.integers(1, 4))
def test_runs_have_equal_hashes_just_if_they_have_equal_words(records, size):
    hashes, starts = WordHashes.from_texts([" ".join(each) for each in records]).hash_ngrams(size)
    runs = [tuple(each[n : n + size]) for each in records for n in range(len(each) - size + 1)]
    assert len(runs) == len(starts)
    assert len(set(runs)) == len(set(hashes)) == len(set(zip(runs, hashes, strict=True)))


def test_case_punctuation_and_width_do_not_count_and_chinese_is_cut_up():
    one, other, chinese = WordHashes.from_texts(
        ["Don't STOP, now_1!", "don t  stop \uff4eow 1", "你好a世界"]
    ).split_records()
    assert np.array_equal(one, other)
    assert len(chinese) == 5


def test_a_near_duplicate_goes_and_a_half_alike_record_stays(fresh):
    edited = chat(words("q3").upper(), words("a3") + " thanks")
    half = chat(words("q4"), words("other"))
    short = [chat("2+2?", "4"), chat("2 + 2", "4."), chat("2+3?", "5")]
    fresh.job([*chats(20), edited, half, chats(1)[0], *short])
    assert [reason for _, reason, _ in dropped(fresh)] == ["duplicate"]
    assert dropped(fresh.job(dedup="near")) == [
        ("data.jsonl:21", "near duplicate", "data.jsonl:4"),
        ("data.jsonl:23", "duplicate", "data.jsonl:1"),
        ("data.jsonl:25", "near duplicate", "data.jsonl:24"),
    ]


def test_near_duplicates_agree_with_the_true_similarity(fresh, monkeypatch):
    monkeypatch.setattr("headrace.store.spill.MAX_BUFFER_BYTES", 2000)
    originals = [words(n, 200).split() for n in range(120)]
    copies = [each[: 200 - n] + words(f"new{n}", n).split() for n, each in enumerate(originals)]
    fresh.job([{"text": " ".join(each)} for each in originals + copies], kind="text", dedup="near")
    gone = {int(record.rpartition(":")[2]) - 121 for record, _, _ in dropped(fresh)}
    alike = [(196 - n) / (196 + n) for n in range(120)]
    assert {n for n in range(120) if alike[n] > 0.9} <= gone <= {n for n in range(120) if alike[n] > 0.7}


def test_shared_prompts_and_templates_make_no_records_alike(fresh):
    system, template = {"role": "system", "content": words("system", 300)}, words("template", 300)
    records = [chat(f"{template} {words(n, 3 + n % 20)}", "Yes") for n in range(80)]
    records += [{"messages": [system, *each["messages"]]} for each in chats(4)]
    fresh.write("test.jsonl", [{"messages": [system, {"role": "user", "content": words("asked")}]}])
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "exclude"}]
    fresh.job(records, sources=sources, dedup="near", decontaminate=True, holdout=0.3, seq_len=8192)
    found = fresh.prepare()["records"]
    assert (found["dropped"], found["kept"] + found["held_out"]) == ({}, 84)


def test_overlap_is_found_inside_a_template_and_from_13_words_on(fresh):
    records = [chat(f"{words('template')} {words(n)}", words(f"a{n}")) for n in range(40)]
    asked = [
        {"question": f"x {' '.join(words(n).split()[9 : 9 + size])} y"} for n, size in ((5, 12), (6, 13))
    ]
    fresh.write("test.jsonl", asked)
    fresh.job(records, sources=[{"path": "test.jsonl", "role": "exclude"}, "data.jsonl"])
    assert dropped(fresh) == [("data.jsonl:7", "overlaps excluded data", "test.jsonl:2")]
    report = fresh.prepare()
    assert (report["excluded"], report["records"]["read"]) == ({"test.jsonl": 2}, 40)


def test_training_records_that_overlap_held_out_ones_go(fresh):
    fresh.write("test.jsonl", chats(3, 100))
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    fresh.job([*chats(5), chat(f"Tell me: {words('q101')}", "Another answer.")], sources=sources)
    assert dropped(fresh) == []
    fresh.job(sources=sources, decontaminate=True)
    assert dropped(fresh) == [("data.jsonl:6", "overlaps held-out data", "test.jsonl:2")]
    assert fresh.prepare()["records"]["held_out"] == 3


def test_only_new_parts_are_read_and_no_shard_is_built_again(fresh, monkeypatch):
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 1000)
    for number in range(3):
        fresh.write(f"data/{number}.jsonl", chats(10, 10 * number))
    fresh.write("test.jsonl", chats(1, 5))
    fresh.job(sources=["data"]).prepare()
    fresh.job(sources=["data", {"path": "test.jsonl", "role": "exclude"}], dedup="near")
    assert set(fresh.report("status")["sources"]["data"]["would_build"]) == {"words"}
    fresh.prepare()
    fresh.write("data/3.jsonl", [chat(words("q2") + "!", words("a2"))])
    fresh.write("test.jsonl", chats(2, 5))
    report = fresh.prepare()
    assert report["parts"] == {"built": 1, "reused": 3}
    assert report["records"]["dropped"] == {"overlaps excluded data": 2, "near duplicate": 1}
    fresh.report("gc")
    assert fresh.prepare()["parts"]["built"] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [(jsonl(chats(1)) + "{oops\n", "test.jsonl:2: invalid JSON"), ("", "holds no records")],
)
def test_excluded_data_must_be_read_whole(fresh, content, message):
    fresh.write("test.jsonl", content)
    assert (
        message
        in fresh.job(chats(3), sources=["data.jsonl", {"path": "test.jsonl", "role": "exclude"}]).refusal()
    )


def test_a_kind_without_prose_says_so(search):
    assert "dedup: this compares what records say" in search.job(pairs(5, 1), dedup="near").refusal()


def test_on_real_data_gsm8k_is_found_and_shared_system_prompts_are_not(project):
    excluded = [
        {"path": real(f"chat/gsm8k/{name}"), "role": "exclude"} for name in ("train.jsonl.gz", "test.jsonl")
    ]
    names = {
        "foundry": "foundry-gsm8k-chat",
        "alpaca": "llamafactory-demos/alpaca_en_demo.json",
        "drone": "openai-cookbook/drone_training.jsonl",
        "retail": "foundry-retail-agent/sft_test.jsonl",
    }
    sources = [{"path": real(f"chat/{path}"), "name": name} for name, path in names.items()]
    project.job(sources=sources + excluded, chat_template=stock_templates()["qwen2_5"], seq_len=16384)
    found = {name: each["records"] for name, each in project.prepare()["sources"].items()}
    overlap = {name: each["dropped"].get("overlaps excluded data", 0) for name, each in found.items()}
    assert (overlap["foundry"], overlap["drone"], overlap["retail"]) == (499, 0, 0), json.dumps(found)
    assert overlap["alpaca"] < 0.01 * found["alpaca"]["read"]


def test_a_short_question_is_found_with_its_benchmarks_instruction(fresh):
    asked = [f"{words('instruction', 12)} {words(n, 10 if n else 2)}" for n in range(40)]
    fresh.write("test.jsonl", [{"question": each} for each in asked])
    other = chat(f"{words('instruction', 12)} {words(0, 2)} {words('more')}", "No.")
    records = [chat(asked[3], "Yes."), {"text": asked[0]}, other, *chats(5)]
    fresh.job(records, sources=["data.jsonl", {"path": "test.jsonl", "role": "exclude"}])
    assert [(record, match) for record, _, match in dropped(fresh)] == [
        ("data.jsonl:1", "test.jsonl:4"),
        ("data.jsonl:2", "test.jsonl:1"),
    ]


def test_every_long_text_of_an_excluded_record_counts(fresh):
    fresh.write("test.jsonl", [{"text": "A label", "question": words("q2")}, {"id": 1}])
    fresh.job(chats(4), sources=["data.jsonl", {"path": "test.jsonl", "role": "exclude"}])
    assert [record for record, _, _ in dropped(fresh)] == ["data.jsonl:3"]
    assert "1 records have no words" in fresh.cli("prepare").err


def test_a_vowel_sign_is_part_of_its_word():
    assert len(set(WordHashes.from_texts(["\u0926\u093f\u0928 \u0926\u093e\u0928"]).words.tolist())) == 2
    assert WordHashes.from_texts(["\u0926\u093f\u0928"]).counts.tolist() == [1]
