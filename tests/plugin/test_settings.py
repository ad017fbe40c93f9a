"""The settings of converters and scorers, and the augmenters that held-out records go through."""

import pytest

from tests.plugins.rollouts.data import quiz
from tests.training.test_runs import interrupt

PLUGINS = """
from headrace.plugin import Augmenter, Converter, Drop, Scorer, Settings
from headrace.plugins.language.documents import Document

class Titled(Converter):
    class Settings(Settings):
        separator: str = ": "

    def convert(self, raw):
        yield {"text": raw["title"] + self.settings.separator + raw["body"]}

class OwnConstructor(Titled):
    def __init__(self, settings):
        super().__init__(settings)
        self.separator = settings.separator * 2

    def convert(self, raw):
        yield {"text": raw["title"] + self.separator + raw["body"]}

class NoArguments(Titled):
    def __init__(self):
        self.unused = None

class Constant(Scorer):
    class Settings(Settings):
        value: float = 1

    def score(self, record, reply):
        return self.settings.value

class Required(Constant):
    class Settings(Settings):
        value: float

class DropOdd(Augmenter):
    record_type = Document

    def augment(self, record, rng):
        if int(record.text) % 2:
            raise Drop("odd")
        yield record

class DropOddEverywhere(DropOdd):
    random = False
"""
TRAIN = {"steps": 3, "rows_per_step": 2, "checkpoint_every": 1, "device": "cpu"}


@pytest.fixture
def converted(fresh):
    fresh.write("mine.py", PLUGINS)
    fresh.write("data.jsonl", [{"title": f"T{n}", "body": "B"} for n in range(40)])

    def job(converter):
        sources = [{"path": "data.jsonl", "converter": converter}]
        return fresh.job(kind="text", sources=sources, seq_len=16, train=TRAIN)

    return job


@pytest.fixture
def scored(fresh):
    fresh.write("mine.py", PLUGINS)

    def job(scorer):
        train = TRAIN | {"scorer": scorer, "max_new_tokens": 2}
        return fresh.job(quiz(12), kind="rollouts", holdout=0.3, seq_len=48, train=train)

    return job


@pytest.mark.parametrize(
    ("converter", "text"),
    [
        ("mine:Titled", "0: B"),
        ({"use": "mine:Titled", "separator": "|"}, "0|B"),
        ({"use": "mine:OwnConstructor", "separator": "|"}, "0||B"),
        ("mine:NoArguments", "0: B"),
    ],
)
def test_a_converter_gets_its_settings(converted, converter, text):
    assert text in "".join(converted(converter).trained()[0])


def test_a_converters_setting_parses_again_unless_it_is_the_default(converted):
    manifest = converted("mine:Titled").manifest()
    default = converted({"use": "mine:Titled", "separator": ": "}).prepare()
    assert (default["manifest"], default["parts"]["built"]) == (manifest, 0)

    job = converted({"use": "mine:Titled", "separator": "|"})
    assert job.report("status")["sources"]["data.jsonl"]["would_build"] == {"parse": 1}
    assert job.manifest() != manifest


def test_an_unfinished_run_is_not_continued_under_another_converter_setting(converted, monkeypatch):
    interrupt(converted("mine:Titled"), monkeypatch, 2)
    assert converted({"use": "mine:Titled", "separator": ": "}).report("status")["training"] == "continue"
    assert converted({"use": "mine:Titled", "separator": "|"}).report("status")["training"] == "start"


@pytest.mark.parametrize(
    ("converter", "message"),
    [
        (
            {"use": "mine:Titled", "seperator": "|"},
            "converter.seperator: unknown key. Did you mean 'separator'?",
        ),
        ({"use": "mine:Titled", "separator": []}, "converter.separator: input should be a valid string"),
        ({"separator": "|"}, "converter: expected a plugin's name, or a mapping"),
        (["mine:Titled"], "converter: expected a plugin's name, or a mapping"),
        ({"use": "mine:Missing"}, "converter: 'mine' defines no 'Missing'"),
        ({"use": "mine:NoArguments", "separator": "|"}, "its __init__ has no parameter `settings`"),
    ],
)
def test_a_bad_converter_setting_is_refused_with_its_line(converted, converter, message):
    refusal = converted(converter).refusal()
    assert message in refusal
    assert "job.yaml:" in refusal


def test_a_scorers_setting_scores_again_and_trains_nothing(scored):
    first = scored("mine:Constant").report("run")
    assert first["metrics"]["after"]["reward"] == 1
    assert scored({"use": "mine:Constant", "value": 1}).report("run")["metrics"] == first["metrics"]

    second = scored({"use": "mine:Constant", "value": 3}).report("run")
    assert (second["model"], second["metrics"]["after"]["reward"]) == (first["model"], 3)


def test_a_bad_scorer_setting_is_refused_before_training(scored):
    assert "train.scorer.valu: unknown key" in scored({"use": "mine:Constant", "valu": 1}).refusal("prepare")
    assert "train.scorer.value: this key is required" in scored("mine:Required").refusal("evaluate")


@pytest.mark.parametrize(("augmenter", "remainders"), [("DropOdd", {0, 1}), ("DropOddEverywhere", {0})])
def test_a_filter_reaches_held_out_records_only_if_it_is_not_random(fresh, augmenter, remainders):
    fresh.write("mine.py", PLUGINS)
    records = [{"text": str(n)} for n in range(40)]
    samples = fresh.job(records, kind="text", holdout=0.5, augment=[f"mine:{augmenter}"]).inspect()
    lines = {split: [s["record"] for s in samples if s["split"] == split] for split in ("train", "held_out")}
    found = {split: {(int(r.partition(":")[2]) - 1) % 2 for r in records} for split, records in lines.items()}
    assert found == {"train": {0}, "held_out": remainders}
