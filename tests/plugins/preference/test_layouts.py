"""What `kind: preference` reads, and what it drops."""

import csv
import io
import json
from itertools import combinations

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.cli.main import main
from headrace.plugin import Drop, Notes
from headrace.plugins.chat.prompts import parse_transcript
from headrace.plugins.preference import layouts, verdicts
from headrace.plugins.preference.kind import Preference
from tests import tiny
from tests.plugins.preference.data import pair, pairs, thumbs
from tests.support import chat, real, stock_templates

END = "<|im_end|>"
USER = {"role": "user", "content": "Sky?"}
BLUE, RED = ({"role": "assistant", "content": text} for text in ("Blue.", "Red."))
TWO = {"prompt": "Sky?", "response_a": "Red.", "response_b": "Blue."}
PAIRS = {
    "explicit texts": pair("Sky?", "Blue.", "Red."),
    "TRL, explicit": pair([USER], [BLUE], [RED]),
    "TRL, implicit": {"chosen": [USER, BLUE], "rejected": [USER, RED]},
    "TRL, implicit texts": {"chosen": "Sky? Blue.", "rejected": "Sky? Red."},
    "whole, with the prompt again": pair("Sky?", [USER, BLUE], [USER, RED]),
    "transcripts": {
        "chosen": "\n\nHuman: Sky?\n\nAssistant: Blue.",
        "rejected": "Human: Sky?\nAssistant: Red.",
    },
    "a transcript as the prompt": pair("\n\nHuman: Sky?\n\nAssistant:", "Blue.", "Red."),
    "LLaMA-Factory, Alpaca": {"instruction": "Sky?", "input": "", "chosen": "Blue.", "rejected": "Red."},
    "LLaMA-Factory, ShareGPT": {
        "conversations": [{"from": "human", "value": "Sky?"}],
        "chosen": {"from": "gpt", "value": "Blue."},
        "rejected": {"from": "gpt", "value": "Red."},
    },
    "OpenAI": {"input": {"messages": [USER]}, "preferred_output": [BLUE], "non_preferred_output": [RED]},
    "other spelling": {"Question": "Sky?", "Chosen": "Blue.", "Rejected": "Red."},
    "a winner": TWO | {"winner": "model_b"},
    "a winner's key": TWO | {"verdict": "Response_B"},
    "chosen as a verdict": TWO | {"chosen": "b"},
    "lists of turns": {
        "prompt": '["Sky?"]',
        "response_a": '["Red."]',
        "response_b": ["Blue."],
        "winner": "b",
    },
    "flags": TWO | {"winner_model_a": 0, "winner_model_b": 1, "winner_tie": 0},
    "two scores": TWO | {"score_a": "3,5", "score_b": 4},
    "votes": TWO | {"annotator1": 2, "annotator2": 1, "annotator3": 2},
    "counted from 0": {
        "prompt": "Sky?",
        "response_0": "Blue.",
        "response_1": "Red.",
        "better_response_id": 0,
    },
    "two conversations": {"conversation_a": [USER, BLUE], "conversation_b": [USER, RED], "winner": "model_a"},
    "rated objects": {
        "instruction": "Sky?",
        "completions": [{"response": "Red.", "overall_score": 2}, {"response": "Blue.", "overall_score": 9}],
    },
    "ranked": {"prompt": "Sky?", "answers": [{"answer": "Red.", "rank": 2}, {"answer": "Blue.", "rank": 1}]},
    "two lists": {"prompt": "Sky?", "responses": ["Red.", "Blue."], "scores": [0, 1]},
}


@pytest.fixture
def job(fresh):
    fresh.kind = "preference"
    return fresh


def sides(job):
    return [
        tuple([span.removesuffix(END) for span in sample[side]] for side in ("chosen", "rejected"))
        for sample in job.inspect()
    ]


def parse(raw):
    return Preference.parse(raw, Preference.Options(), Notes())


@pytest.mark.parametrize("name", PAIRS)
def test_every_layout_gives_the_same_pair(name):
    notes = Notes()
    assert Preference.parse(PAIRS[name], Preference.Options(), notes) == parse(PAIRS["explicit texts"])
    assert not [note for note in +notes if "unread" in note]


def test_inspect_gives_the_trained_spans_of_both_sides(job):
    earlier = chat("Hi.", "Hello.", "Sky?")["messages"]
    record = {"chosen": [*earlier, BLUE, USER, BLUE], "rejected": [*earlier, RED]}
    (sample,) = job.job([record]).inspect()
    assert (sample["chosen"], sample["rejected"]) == ([f"Blue.{END}"] * 2, [f"Red.{END}"])
    render = tiny.small_tokenizer().apply_chat_template
    assert sample["input_ids"] == [n for each in record.values() for n in render(each)["input_ids"][:-1]]


def test_tools_and_a_template_that_rewrites_history_work_as_for_chat(job):
    template = stock_templates()["qwen3"].read_text()
    job.model = tiny.save_model(job.folder / "m", tokenizer=tiny.tokenizer_for(template, END))
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {"at": "sky"}}}]}
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    thought = BLUE | {"reasoning_content": "Hm."}
    (sample,) = job.job([pair([USER], [call], [thought, USER, RED], tools=tools)]).inspect()
    assert '"name": "look"' in sample["chosen"][0]
    assert ["Hm." in span for span in sample["rejected"]] == [True, False]
    assert job.job([pair([USER], [call], [thought, USER, RED], tools=tools)]).report("run")["steps"] == 1


def test_what_cannot_be_learnt_is_dropped_and_counted(job):
    records = [
        pair("Sky?", "Blue.", "Blue. "),
        {"chosen": [USER, BLUE], "rejected": [USER, BLUE]},
        TWO | {"winner": "tie (bothbad)"},
        TWO | {"annotator1": 1, "annotator2": 2},
        TWO | {"winner": None},
        pair("Sky?", "Blue.", ""),
        pair("Sky?", "Blue.", "Red. " * 50),
        pair([USER], [BLUE], [RED | {"finish_reason": "length"}]),
        chat("Sky?", "Blue.", thumbs=""),
        {"chosen": chat("Sea?", "Blue.")["messages"], "rejected": [USER, RED]},
        TWO | {"winner": "mine"},
        TWO | {"response_c": "Grey.", "winner": "a"},
        {"prompt": "Sky?", "responses": ["a"] * 33, "scores": list(range(33))},
        {"frage": "Sky?", "chosen": "It is blue.", "rejected": "It is red."},
        pair("Sky?", "Blue. " * 5, "Red. " * 5),  # each side fits, and the two together would not
    ]
    drops = job.job(records, seq_len=64, max_invalid=1).drops()
    assert [(drop["reason"], drop["invalid"]) for drop in drops] == [
        *[("equal replies", False)] * 2,
        *[("tie", False)] * 2,
        ("no verdict", False),
        ("empty reply", False),
        ("too long", False),
        ("reply was cut off", False),
        ("no feedback", False),
        ("prompts differ", True),
        ("unknown verdict", True),
        ("unknown layout", True),
        ("too many replies", True),
        ("no prompt", True),
    ]
    assert len(job.ids()[0]) > 64
    assert "data.jsonl:7" in job.job(records, seq_len=64, max_invalid=1, overlong="error").refusal()


def test_verdicts_that_count_from_0_are_not_taken_for_ties(job):
    records = [{"prompt": f"Sky {n}?", "response1": "a", "response2": "b", "label": n % 2} for n in range(8)]
    assert "0 may mean the first reply" in job.job(records).refusal()
    assert "its `label` is 0" in job.job([TWO | {"label": n % 3} for n in range(30)]).refusal()


def test_numbers_on_a_scale_around_0_are_not_taken_for_verdicts_or_thumbs(job):
    records = [{"prompt": f"Sky {n}?", "response1": "a", "response2": "b", "label": n - 2} for n in range(5)]
    assert "verdicts below 0" in job.job(records).refusal()
    records = [{"prompt": f"Sky {n}?", "response": "a", "vote": n} for n in ("+1", -1, 0)]
    assert "both -1 and 0" in job.job(records).refusal()
    assert sides(job.job(records[:2])) == [(["a"], []), ([], ["a"])]


def test_a_table_with_its_own_names_is_read_through_fields(job):
    text = io.StringIO()
    rows = [["Ask", "Old", "New", "Pick"], ["Sky?", "Red.", "Blue.", "New"], ["Sea?", "Wet.", "Dry.", "1"]]
    csv.writer(text, delimiter=";").writerows(rows)
    job.write("a.csv", text.getvalue())
    job.job(sources=["a.csv"], fields={"prompt": "Ask", "first": "Old", "second": "New", "verdict": "Pick"})
    assert sides(job) == [(["Blue."], ["Red."]), (["Wet."], ["Dry."])]


def test_thumbs_have_one_side_and_only_the_last_reply_is_theirs(job):
    records = [
        chat("Hi.", "Hello.", "Sky?", "Blue.", label=True),
        {"prompt": "Sky?", "completion": "Red.", "label": 0},
        {"instruction": "Sea?", "output": "Dry.", "kto_tag": "false"},
        {"prompt": [USER], "completion": [BLUE], "feedback": "Thumbs up"},
        {"question": "Sun?", "answer": "Cold.", "rating": "down"},
    ]
    assert sides(job.job(records)) == [
        (["Blue."], []),
        ([], ["Red."]),
        ([], ["Dry."]),
        (["Blue."], []),
        ([], ["Cold."]),
    ]
    assert "train.objective: kto" in job.refusal("run")


def test_ratings_in_records_of_their_own_are_paired_and_appending_changes_no_old_pair(job):
    rows = [("Sky?", "Red.", 1), ("Sea?", "Wet.", 3), ("Sky?", "Blue.", 5), ("Sky?", "Grey.", 1)]
    records = [dict(zip(("prompt", "response", "rating"), row, strict=True)) for row in rows]
    assert sides(job.job(records[:3])) == [(["Blue."], ["Red."])]
    assert sides(job.job(records)) == [(["Blue."], ["Red."]), (["Blue."], ["Grey."])]
    assert [drop["reason"] for drop in job.drops()] == ["paired by a later record", "nothing to compare"]
    assert job.prepare()["notes"]["pairs of rated replies left out: tie"] == 1


@pytest.mark.parametrize("holdout_by", ["topic", "record"])
def test_the_pairs_of_a_prompt_stay_in_one_split(job, holdout_by):
    records = [pair(f"What about number {n // 4}?", f"A{n}", f"B{n}") for n in range(160)]
    splits = [sample["split"] for sample in job.job(records, holdout=0.4, holdout_by=holdout_by).inspect()]
    assert {tuple(splits[n : n + 4]) for n in range(0, 160, 4)} == {("train",) * 4, ("held_out",) * 4}


def test_real_files_give_their_known_counts(project):
    project.kind = "preference"
    report = project.job(sources=[real("preference/pandalm/testset-v1.json")], dedup="none").prepare()
    assert report["records"]["dropped"] == {"tie": 105, "empty reply": 52}
    assert [report["notes"][f"verdicts for the {each} reply"] for each in ("first", "second")] == [422, 472]
    for name in ("dpo", "kto"):
        project.job(
            sources=[real(f"chat/llamafactory-demos/{name}_en_demo.json")], seq_len=8192, dedup="none"
        )
        assert project.prepare()["records"]["kept"] == 300


@pytest.mark.parametrize(
    ("records", "kind", "objective"),
    [
        (pairs(40), "preference", None),
        (thumbs(40), "preference", "kto"),
        (
            [{"prompt": f"{n // 2}?", "response": f"It is {n}.", "score": n % 2} for n in range(40)],
            "preference",
            None,
        ),
        ([{"prompt": f"{n}?", "completion": f"It is {n}.", "score": n % 5} for n in range(40)], "chat", None),
    ],
)
def test_init_recognises_feedback(fresh, records, kind, objective):
    path = fresh.write("data.jsonl", records)
    assert (
        main(["init", str(path), "--out", str(fresh.file), "--model", str(fresh.model), "--workers", "1"])
        == 0
    )
    keys = yaml.safe_load(fresh.file.read_text())
    assert (keys["kind"], keys["train"].get("objective")) == (kind, objective)
    assert fresh.report("run", "--set", "train.steps=1", "--set", "train.max_new_tokens=2")["steps"] == 1


@given(
    st.lists(st.text("ab .\n", min_size=1).map(str.strip).filter(bool), min_size=2, max_size=6), st.booleans()
)
def test_a_transcript_gives_back_its_turns(turns, starts_blank):
    text = "".join(f"\n\n{('Human', 'Assistant')[n % 2]}: {turn}" for n, turn in enumerate(turns))
    messages = parse_transcript(text if starts_blank else text.lstrip())
    assert [{"role": each.role, "content": each.content} for each in messages] == chat(*turns)["messages"]


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 3)), min_size=2, max_size=6))
def test_rated_replies_give_each_pair_that_differs_in_text_and_rating(rated):
    ordered = sorted(rated, key=lambda each: -each[1])
    expected = [(a[0], b[0]) for a, b in combinations(ordered, 2) if a[0] != b[0] and a[1] != b[1]]
    raw = {"prompt": "?", "replies": [{"text": text, "rating": rating} for text, rating in rated]}
    if not expected:
        with pytest.raises(Drop):
            parse(raw)
        return
    record = parse(raw)
    texts = [each.messages[-1].content for each in record.conversations]
    assert [(texts[chosen], texts[rejected]) for chosen, rejected in record.comparisons] == expected


VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, 1, 2.5, "", "a", "tie", "up", "Human: a\nAssistant: b", "[", USER, BLUE, RED]
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "rating", "messages"]), inner)
    ),
    max_leaves=5,
)
KEYS = st.sampled_from(
    sorted({*layouts.FIELDS, *verdicts.THUMB_KEYS, *(key for each in PAIRS.values() for key in each)})
)


@settings(max_examples=600)
@given(st.sampled_from([*PAIRS.values(), *thumbs(2), {}]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_record_is_parsed_or_dropped_with_a_reason(valid, changes):
    try:
        record = parse(json.loads(json.dumps(valid | changes)))
    except Drop as drop:
        record = drop.reason
    if not isinstance(record, str):
        assert all(each.reply_indices()[0] >= record.prompt_length for each in record.conversations)
    assert record
