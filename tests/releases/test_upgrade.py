"""A job that release 0.1.0 has run keeps its split and its verdicts, and gets a history."""

import json
from pathlib import Path

import mido
import pytest

from tests.releases.test_releases import HERE, extract
from tests.support import chat


@pytest.fixture
def job(tmp_path):
    """Its finished run is what the job asks for."""
    job, _ = extract(HERE / "0.1.0/chat.tar.xz", tmp_path)
    assert len(job.report("abandon")["runs"]) == 1
    job.file.write_text(job.file.read_text().replace("seed: 1", "seed: 0"))
    return job


def test_a_finished_run_is_not_trained_or_judged_again_and_has_a_history(job):
    (record,) = job.store.glob("jobs/job/runs/*.json")
    stored = record.read_bytes()
    assert job.prepare()["warnings"] == []
    assert job.report("status")["training"] == "nothing"
    report = job.report("run")
    assert (Path(report["model"]).parent.name, report["promoted"]) == (record.stem, True)
    assert record.read_bytes() == stored
    (night,) = job.report("history")["runs"]
    assert (night["current"], night["sources"]["data.jsonl"]["read"]) == (True, 60)
    assert Path(night["report"]).exists()


def test_status_says_what_leaks_and_the_switch_leaves_out_what_the_old_model_has_seen(job):
    data = job.folder / "data.jsonl"
    prompts = [json.loads(line)["messages"][0]["content"] for line in data.read_text().splitlines()]
    with data.open("a") as file:
        file.writelines(json.dumps(chat(prompt, "No idea.")) + "\n" for prompt in prompts[:8])
    job.prepare()
    status = job.report("status")
    assert (status["holdout_by"], status["leaks"]["data.jsonl"]["shared"] > 0) == ("record", True)
    assert "Set `holdout_by: topic`" in job.cli("status").out

    job.file.write_text(job.file.read_text() + "holdout_by: topic\ngate: {margin: -9}\n")
    assert job.report("status")["leaks"] == {}
    assert job.report("run")["gate"]["left_out"] > 0


def test_a_music_model_still_writes_a_piece_with_one_tempo(tmp_path):
    job, _ = extract(HERE / "0.1.0/music.tar.xz", tmp_path)
    flags = ["--out", tmp_path / "a.mid", "--max-tokens", 600, "--temperature", 5]
    assert job.report("generate", "A tune.", *flags)["notes"] > 0
    assert sum(message.type == "set_tempo" for message in mido.MidiFile(tmp_path / "a.mid")) == 1


def test_its_model_is_continued_with_replay_and_a_record_that_has_left_is_found_by_its_tokens(job):
    data = job.folder / "data.jsonl"
    (old,) = (night["run"] for night in job.report("history")["runs"])
    line = next(each for each in job.report("trace", "--record", "data.jsonl")["records"] if each["steps"])
    lines = data.read_text().splitlines(keepends=True)
    prompt = json.loads(lines.pop(int(line["record"].partition(":")[2]) - 1))["messages"][0]["content"]
    data.write_text("".join(lines))
    flags = ["--set", "train.start_from=current", "--set", "train.replay=1", "--set", "train.epochs=1"]
    status = job.report("status", *flags)
    assert (status["starts_from"], status["vanished_records"], status["replayed_records"] > 0) == (
        old,
        1,
        True,
    )

    erased = job.report("erase", "--match", f"user\n{prompt}<", "--yes")
    assert ([each["record"] for each in erased["records"]], erased["runs"]) == ([line["record"]], [old])
    assert "<mark>" not in Path(job.report("history")["runs"][0]["report"]).read_text()
    assert job.report("run", *flags, "--set", "gate=false")["promoted"]
    assert not (job.store / "runs" / old).exists()
