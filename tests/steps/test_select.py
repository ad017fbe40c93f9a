from tests.support import chat, jsonl, sums


def held_out(project):
    return {tuple(sample["input_ids"]) for sample in project.inspect() if sample["split"] == "held_out"}


def test_of_duplicates_in_any_layout_or_source_the_first_stays(fresh):
    fresh.write("b.jsonl", [chat("x", "y"), {"prompt": "q", "completion": "a"}])
    fresh.job([chat("q", "a"), chat("q", "a", id=7)], sources=["data.jsonl", "b.jsonl"])
    assert [(drop["record"], drop["detail"]) for drop in fresh.drops()] == [
        ("data.jsonl:2", "same as data.jsonl:1"),
        ("b.jsonl:2", "same as data.jsonl:1"),
    ]
    assert fresh.prepare("--set", "dedup=none")["records"]["kept"] == 4


def test_the_held_out_split_is_stable_as_data_grows_and_moves(fresh):
    before = held_out(fresh.job(sums(300), holdout=0.2))
    assert 35 < len(before) < 85
    old = set(map(tuple, fresh.ids()))
    assert held_out(fresh.job(sums(400)[::-1], holdout=0.2, seed=9)) & old == before


def test_variants_stay_on_the_side_of_their_record(fresh):
    records = [chat(f"q{n}", "a", "and?", "b") for n in range(40)]
    sides = {}
    for sample in fresh.job(records, holdout=0.5, only_last=True, augment=["turn_prefixes"]).inspect():
        sides.setdefault(sample["record"], []).append(sample["split"])
    assert set(map(tuple, sides.values())) == {("train", "train"), ("held_out", "held_out")}


def test_an_eval_source_replaces_the_holdout_and_its_records_leave_training(fresh):
    fresh.write("eval.jsonl", sums(5))
    fresh.job(sums(50), sources=["data.jsonl", {"path": "eval.jsonl", "role": "eval"}], holdout=0.5)
    assert fresh.prepare()["records"] == {"read": 55, "kept": 45, "held_out": 5, "dropped": {"duplicate": 5}}


def test_invalid_records_fail_a_source_only_past_five_and_max_invalid(fresh):
    def job(bad, **keys):
        fresh.write("data.jsonl", jsonl(sums(20)) + "oops\n" * bad)
        return fresh.job(**keys)

    assert job(5).prepare()["records"]["kept"] == 20
    assert "6 of 26 records are invalid" in job(6).refusal()
    assert job(6, max_invalid=0.25).prepare()["records"]["kept"] == 20
    assert "data.jsonl:21: invalid JSON" in job(1, max_invalid=0).refusal()


def test_a_source_that_yields_nothing_is_an_error(fresh):
    assert "holds no records" in fresh.job([]).refusal()


SHOUT = """
from headrace.plugin import Augmenter, Settings
from headrace.plugins.language.documents import Document

class Shout(Augmenter):
    class Settings(Settings):
        mark: str = "!"
    record_type = Document
    def augment(self, record, rng):
        yield Document(f"{record.text} {rng.randrange(10**9)}{self.settings.mark}")
"""


def test_a_random_augmenter_beside_the_job_is_seeded_by_content_and_spares_held_out_data(fresh):
    fresh.write("mine.py", SHOUT)
    records = [{"text": f"text {n}"} for n in range(20)]
    keys = {"kind": "text", "holdout": 0.3, "augment": [{"use": "mine:Shout", "variants": 2, "mark": "?"}]}
    samples = fresh.job(records, **keys).inspect()
    assert {(sample["split"], "?" in sample["trained"][0]) for sample in samples} == {
        ("train", True),
        ("held_out", False),
    }
    ids = sorted(sample["input_ids"] for sample in samples)
    assert len(set(map(tuple, ids))) == len(ids) > 20
    assert sorted(fresh.job(records[::-1], **keys).ids()) == ids
    assert sorted(fresh.job(records, seed=1, **keys).ids()) != ids
    fresh.write("mine.py", SHOUT.replace("10**9", "10**8"))
    assert fresh.prepare()["parts"]["built"] == 1
