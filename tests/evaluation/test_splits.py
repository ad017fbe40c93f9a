"""What is held out has nothing in common with what is trained on."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plugins.music.data import tunes
from tests.plugins.retrieval.data import pairs
from tests.plugins.rollouts.data import rollout
from tests.support import chat, sums


def sides(job):
    """The numbers of the cases that are trained on, and of those that are held out."""
    return [set(re.findall(r"case (\d+)", " ".join(texts))) for texts in job.texts().values()]


def assert_apart(trained, held_out):
    assert (bool(trained), bool(held_out), trained & held_out) == (True, True, set())


def requests(count, *opening):
    """A log with a record for each request of `count` conversations."""
    records = []
    for n in range(count):
        turns = [*opening, f"About case {n}?", "Yes.", "And then?", "It went on.", "And so?", "It ended."]
        records += [chat(*turns[:end]) for end in range(2, len(turns) + 1, 2)]
    return records


def with_system(records, text):
    return [{"messages": [{"role": "system", "content": text}, *each["messages"]]} for each in records]


def test_the_requests_of_a_conversation_stay_on_one_side(fresh):
    assert_apart(*sides(fresh.job(requests(30), holdout=0.3)))


def test_the_answers_to_a_prompt_stay_on_one_side(fresh):
    records = [chat(f"About case {n}?", answer) for n in range(500) for answer in ("Yes.", "No.")]
    assert_apart(*sides(fresh.job(records, holdout=0.1)))


def test_a_common_greeting_neither_ties_conversations_together_nor_lets_them_leak(fresh):
    trained, held_out = sides(fresh.job(requests(60, "Hi", "Hello!"), holdout=0.3))
    assert_apart(trained, held_out)
    assert 8 <= len(held_out) <= 30


def test_a_new_system_prompt_moves_no_record(fresh):
    records = [chat(f"About case {n}?", "Yes.") for n in range(100)]
    before = sides(fresh.job(with_system(records, "Be brief."), holdout=0.25))
    assert sides(fresh.job(with_system(records, "Be very brief."), holdout=0.25)) == before


def test_one_question_about_many_texts_in_the_system_prompt_is_many_topics(fresh):
    asking = [chat("Please summarise the text above.", "It is short.")]
    records = [each for n in range(60) for each in with_system(asking, f"The text of case {n}.")]
    assert_apart(*sides(fresh.job(records, holdout=0.3)))


@pytest.mark.parametrize(
    ("fixture", "kind", "records"),
    [
        ("fresh", "chat", sums(60)),
        ("fresh", "text", [{"text": f"Page {n}."} for n in range(60)]),
        ("fresh", "rollouts", [rollout(f"{n}?", "Yes.", n % 2) for n in range(60)]),
        ("search", "retrieval", pairs(60)),
        ("music", "music", tunes(60)),
    ],
)
def test_a_named_group_stays_on_one_side(request, fixture, kind, records):
    records = [record | {"customer": {"id": n // 4}} for n, record in enumerate(records)]
    source = {"path": "data.jsonl", "fields": {"group": "customer.id"}}
    job = request.getfixturevalue(fixture).job(records, kind=kind, sources=[source], holdout=0.4)
    customers = {"train": set(), "held_out": set()}
    for sample in job.inspect():
        customers[sample["split"]].add((int(sample["record"].split(":")[1]) - 1) // 4)
    assert_apart(*customers.values())


@pytest.mark.parametrize("kind", ["chat", "rollouts"])
def test_eval_records_are_not_trained_on_even_without_dedup(fresh, kind):
    records = [rollout(f"About case {n}?", f"It is {r}.", r) for n in range(20) for r in (0, 1)]
    fresh.write("test.jsonl", records[:10])
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    trained, held_out = sides(fresh.job(records, kind=kind, sources=sources, dedup="none"))
    assert (len(trained), len(held_out), trained & held_out) == (15, 5, set())
    assert {drop["reason"] for drop in fresh.drops()} == {"overlaps held-out data"}


@settings(max_examples=10)
@given(st.permutations(range(60)), st.integers(1, 59))
def test_neither_order_nor_files_nor_later_records_move_a_conversation(fresh, order, cut):
    records = requests(20)
    expected = sides(fresh.job(records, holdout=0.3))
    fresh.write("d/a.jsonl", [records[n] for n in order[:cut]])
    fresh.write("d/b.jsonl", [*(records[n] for n in order[cut:]), *sums(cut)])
    assert sides(fresh.job(sources=["d"], holdout=0.3)) == expected


def test_status_tells_a_job_that_is_split_by_record_what_leaks(fresh):
    job = fresh.job(requests(30), holdout=0.3, holdout_by="record")
    trained, _ = sides(job)
    held_out = job.texts()["held_out"]
    shared = sum(re.search(r"case (\d+)", text)[1] in trained for text in held_out)
    assert job.report("status")["leaks"] == {"data.jsonl": {"held_out": len(held_out), "shared": shared}}
    assert f"{shared} of {len(held_out)} held-out records share a topic" in job.cli("status").out
    assert "Set `holdout_by: topic`" in job.cli("status").out
    assert "holdout_by" not in job.job(holdout=0.3).cli("status").out.partition("would")[2]


@pytest.mark.parametrize(("dedup", "shared"), [("none", 5), ("exact", 0)])
def test_status_also_counts_the_eval_records_that_such_a_job_trains_on(fresh, dedup, shared):
    fresh.write("test.jsonl", sums(8, 15))
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    job = fresh.job(sums(20), sources=sources, dedup=dedup, holdout_by="record")
    job.prepare()
    assert job.report("status")["leaks"] == {"test.jsonl": {"held_out": 8, "shared": shared}}


def test_an_opening_that_is_common_in_training_is_so_in_a_small_eval_source_too(fresh):
    opening = ("Answer as in this example: what is 1+1?", "2")
    fresh.write("test.jsonl", [chat(*opening, f"About case {n}?", "Yes.") for n in range(15)])
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    trained, held_out = sides(fresh.job(requests(40, *opening), sources=sources))
    assert (len(trained), len(held_out), trained & held_out) == (25, 15, set())


def test_an_unchanged_file_gets_new_topics_when_other_data_makes_its_opening_common(fresh):
    opening = ("Answer as in this example: what is 1+1?", "2")
    fresh.write("test.jsonl", [chat(*opening, f"About case {n}?", "Yes.") for n in range(15)])
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    fresh.job(sums(20), sources=sources).prepare()
    trained, held_out = sides(fresh.job(requests(40, *opening), sources=sources))
    assert (len(trained), len(held_out), trained & held_out) == (25, 15, set())


def test_a_greeting_under_a_system_prompt_with_a_clock_lets_nothing_leak(fresh):
    log = enumerate(requests(60, "Hi", "Hello!"))
    records = [each for second, record in log for each in with_system([record], f"The time is {second}.")]
    assert_apart(*sides(fresh.job(records, holdout=0.3)))
