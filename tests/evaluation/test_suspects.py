from pathlib import Path

from tests.evaluation.colours import COLOURS, colour_job, colours
from tests.support import chat, sums

CONTINUING = {"start_from": "current"}


def test_wrong_labels_come_first_with_the_models_answer_before_and_after_they_are_trained_on(fresh):
    first = colour_job(fresh, CONTINUING, gate=False).report("run")
    new = colours(40, 200)
    wrong = {}
    for position in (3, 17, 29):
        right = new[position]["messages"][1]["content"]
        new[position]["messages"][1]["content"] = next(name for name in COLOURS.values() if name != right)
        wrong[151 + position] = right
    fresh.write("data.jsonl", colours(150) + new)

    before = fresh.report("suspects", "--top", 3)
    assert (before["run"], before["scored"], len(before["suspects"])) == (
        Path(first["model"]).parent.name,
        40,
        40,
    )
    assert {each["line"]: each["answer"] for each in before["suspects"][:3]} == wrong
    top = before["suspects"][0]
    assert (top["file"], top["reason"], top["record"]) == (
        "data.jsonl",
        "high loss",
        f"data.jsonl:{top['line']}",
    )
    assert [top["prompt"], top["reference"]] == [m["content"] for m in new[top["line"] - 151]["messages"]]
    assert before["suspects"][3]["answer"] is None

    report = Path(fresh.report("run")["report"]).read_text()
    assert all(f"data.jsonl:{line}<" in report.partition("Suspect records")[2] for line in wrong)
    assert fresh.report("suspects", "--top", 3) == before  # the current model has seen them by now
    assert f"1. {top['record']}: high loss" in fresh.cli("suspects").out


def test_equal_prompts_with_different_answers_are_found_without_a_trained_model(fresh):
    system = {"role": "system", "content": "Be wrong."}
    other_context = {"messages": [system, *chat("1+1?", "It is 3.")["messages"]]}
    fresh.job(
        [*sums(20), chat("0+0?", "It is 9."), other_context, *sums(1)], seq_len=96, train={"device": "cpu"}
    )
    found = fresh.report("suspects")
    conflicts = {each["line"]: each["detail"] for each in found["suspects"] if each["reason"] != "high loss"}
    assert conflicts.keys() <= {1, 21}
    assert found["suspects"][0]["reason"] == "conflicting answers"
    assert (found["run"], found["scored"]) == (None, 22)
    assert conflicts == {
        1: "its prompt has another answer at data.jsonl:21",
        21: "its prompt has another answer at data.jsonl:1",
    }


def test_only_a_night_that_is_far_more_surprising_than_usual_raises_an_alarm(fresh):
    colour_job(fresh, CONTINUING, gate=False).report("run")
    gentle = ["--set", "train.steps=2", "--set", "train.lr=1e-6", "--set", "train.replay=0"]
    fresh.write("data.jsonl", colours(180))
    assert fresh.report("run", *gentle, "--set", "train.steps=8")["warnings"] == []
    shifted = dict(zip("RGB", ["green", "blue", "red"], strict=True))
    fresh.write("data.jsonl", colours(180) + colours(30, 300, shifted))
    (alarm,) = fresh.report("run", *gentle)["warnings"]
    assert "The new records surprise the current model" in alarm
    assert fresh.report("history")["runs"][-1]["warnings"] == [alarm]
