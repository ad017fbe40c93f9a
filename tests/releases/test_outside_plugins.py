from pathlib import Path

import pytest
from safetensors.torch import load_file


def test_a_new_kind_and_objective_need_only_the_stable_interface(fresh):
    fresh.write("points.py", Path(__file__).with_name("points.py").read_text())
    points = [{"x": n / 50, "y": 3 * n / 50 + 1} for n in range(-50, 50)]
    train = {"steps": 80, "rows_per_step": 4, "lr": 0.3, "device": "cpu"}
    job = fresh.job([*points, {"x": 0}], kind="points:Points", seq_len=4, holdout=0.2, train=train, gate={})
    assert job.inspect()[0]["point"] == [-1, -2]
    report = job.report("run")
    line = load_file(Path(report["model"]) / "line.safetensors")
    assert (line["weight"].item(), line["bias"].item()) == pytest.approx((3, 1), abs=0.05)
    assert report["records"]["dropped"] == {"not a point": 1}
    assert report["promoted"]
    assert Path(report["report"]).exists()


CONVERTERS = """
from headrace.plugin import Converter

class Base(Converter):
    def convert(self, raw):
        yield {"text": raw["text"] + self.settings["end"]}

class Attribute(Base):
    settings = {"end": "!"}

class Parameter(Base):
    def __init__(self, settings=None):
        self.settings = settings or {"end": "!"}

class Property(Base):
    settings = property(lambda self: {"end": "!"})

class Mixin:
    def __init__(self):
        self.settings = {"end": "!"}

class Mixed(Base, Mixin):
    pass
"""


@pytest.mark.parametrize("converter", ["Attribute", "Parameter", "Property", "Mixed"])
def test_a_converter_may_have_its_own_meaning_of_settings(fresh, converter):
    fresh.write("mine.py", CONVERTERS)
    sources = [{"path": "data.jsonl", "converter": f"mine:{converter}"}]
    assert "b c!" in fresh.job([{"text": "a b c"}], kind="text", sources=sources).trained()[0][0]
