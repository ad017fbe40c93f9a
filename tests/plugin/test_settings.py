"""The settings of converters and scorers."""

import pytest

from headrace.job.file import load_job
from tests.plugins.rollouts.data import quiz
from tests.training.runs import interrupt

PLUGINS = """
from pydantic import SecretStr
from headrace.plugin import Converter, Scorer, Settings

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

class Forgetful(Titled):
    def __init__(self, settings):
        pass

class Exact(Converter):
    class Settings(Settings):
        words: frozenset[str] = frozenset()
        key: SecretStr = SecretStr("")

    def convert(self, raw):
        yield {"text": f"{raw['title']} {self.settings.key.get_secret_value()} {len(self.settings.words)}"}

class Constant(Scorer):
    class Settings(Settings):
        value: float = 1

    def score(self, record, reply):
        return self.settings.value

class Required(Constant):
    class Settings(Settings):
        value: float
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
        ({"use": "mine:Forgetful", "separator": "|"}, "0|B"),
        ({"use": "mine:Exact", "key": "k", "words": ["a", "b"]}, "0 k 2"),
    ],
)
def test_a_converter_gets_its_settings(converted, converter, text):
    assert text in "".join(converted(converter).trained()[0])


def test_a_set_is_keyed_as_it_was_written(converted):
    words = list("edcbafghij")
    (source,) = load_job(converted({"use": "mine:Exact", "words": words}).file).sources
    assert source.converter.cache_key[1] == {"words": words}


def test_an_override_adds_a_setting_to_a_bare_name(converted):
    (source,) = load_job(converted("mine:Titled").file, ["sources.0.converter.separator=+"]).sources
    assert source.converter.create().settings.separator == "+"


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
