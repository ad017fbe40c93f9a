import json
from pathlib import Path

import pytest
import yaml

from headrace.runs.history import History
from tests import tiny
from tests.evaluation.nights import TRAIN, current
from tests.support import sums
from tests.training.runs import interrupt, weights


@pytest.fixture
def gated(fresh):
    return fresh.job(sums(60), seq_len=96, holdout=0.3, gate={"metric": "loss"}, train=TRAIN)


def test_only_a_winner_becomes_current_and_a_ruinous_rate_is_none(gated):
    good = gated.report("run")
    assert (good["promoted"], good["gate"]["against"], current(gated)) == (
        True,
        "the base model",
        good["model"],
    )
    ruined = gated.report("run", "--set", "train.lr=5")
    assert (ruined["promoted"], current(gated)) == (False, good["model"])
    assert ruined["gate"]["incumbent"] == pytest.approx(good["metrics"]["after"]["loss"])
    assert ruined["gate"]["interval"][1] < 0
    assert "The gate refused it: loss" in gated.cli("run", "--set", "train.lr=5").out


def test_the_margin_and_the_interval_decide(gated):
    gate = gated.report("run", "--set", "gate.margin=99")["gate"]
    between = (gate["gain"] + gate["interval"][0]) / 2
    assert not gate["passed"]
    assert not gated.report("run", "--set", f"gate={{margin: {between}, significant: true}}")["promoted"]
    assert gated.report("run", "--set", f"gate.margin={between}")["promoted"]


def test_the_current_model_is_scored_anew_on_the_candidates_data(gated):
    first = gated.report("run")
    gated.write("data.jsonl", sums(90))
    expected = gated.report("evaluate", "--model", first["model"])["metrics"]["loss"]
    assert (
        gated.report("run")["gate"]["incumbent"]
        == pytest.approx(expected)
        != first["metrics"]["after"]["loss"]
    )


def test_a_gate_that_cannot_decide_is_refused_before_training(gated):
    assert "no held-out data gives `loss`" in gated.refusal("run", "--set", "holdout=0")
    assert "no metric 'ndcg@10'" in gated.refusal("run", "--set", "gate.metric=ndcg@10")
    assert not list(gated.store.glob("runs/*/model"))


def test_promote_goes_back_and_a_run_with_nothing_new_does_not_undo_that(gated):
    models = [gated.report("run", "--set", f"train.steps={steps}")["model"] for steps in (1, 2, 4)]
    assert current(gated) == models[2]
    for model in (models[1], models[0]):
        gated.report("promote")
        gated.report("run")
        assert current(gated) == model
    assert "No model was current before" in gated.refusal("promote")
    gated.report("promote", Path(models[2]).parent.name[:6])
    assert current(gated) == models[2]
    assert "No finished run matches 'nothing'" in gated.refusal("promote", "nothing")


def test_a_crash_between_the_verdict_and_the_link_is_made_good(gated, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(History, "promote", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        assert gated.cli("run").code == 130
    assert gated.report("run")["model"] == current(gated)


def test_training_from_the_current_model_settles_its_start_once(gated, monkeypatch):
    flags = "--set", "train.start_from=current"
    first = gated.report("run", *flags)
    assert gated.report("run", *flags)["model"] == first["model"]
    gated.job(sums(90), seq_len=96, holdout=0.3, train=TRAIN | {"start_from": "current"})
    interrupt(gated, monkeypatch, 3)
    gated.report("run", "--set", "train.start_from=base")  # another model is current now
    second = gated.report("run")
    expected = gated.report("run", "--set", f"model={first['model']}", "--set", "train.start_from=base")
    assert (weights(second), second["metrics"]["before"]) == (
        weights(expected),
        expected["metrics"]["before"],
    )


def test_a_card_has_the_job_the_data_and_the_metrics_and_no_secret(fresh, site):
    url = site.add("/a.jsonl", "".join(json.dumps(each) + "\n" for each in sums(30)))
    report = fresh.job(sources=[f"{url}?token=hush"], seq_len=96, holdout=0.3, train=TRAIN).report("run")
    card = (Path(report["model"]) / "README.md").read_text()
    job, _, data, metrics = (yaml.safe_load(block.removeprefix("yaml")) for block in card.split("```")[1::2])
    assert (job["sources"], job["train"], metrics) == ([url], TRAIN, report["metrics"])
    assert (data["manifest"], len(data["sources"][url]["digest"])) == (Path(report["manifest"]).stem, 32)
    assert not [path for path in fresh.store.glob("jobs/**/*.json") if "hush" in path.read_text()]


def test_going_back_skips_what_was_rejected_and_a_new_gate_does_not_undo_it(gated):
    def run(steps, *flags):
        return gated.report("run", "--set", f"train.steps={steps}", "--set", "gate=null", *flags)

    first, second, _ = (run(steps)["model"] for steps in (1, 2, 3))
    gated.report("promote")
    assert (run(3, "--set", "gate={}")["promoted"], current(gated)) == (False, second)
    fourth = run(4)["model"]
    for steps in (5, 6):
        run(steps, "--set", "gate={margin: 99}")
    gated.report("gc", "--keep", 1)
    gated.report("promote")
    assert (current(gated), Path(first).exists()) == (second, False)
    assert (run(7)["promoted"], run(4)["promoted"], fourth != current(gated)) == (True, False, True)


def test_earlier_settings_make_their_model_current_again(gated):
    models = [
        gated.report("run", "--set", "gate=false", "--set", f"train.steps={steps}")["model"]
        for steps in (1, 2, 1)
    ]
    assert current(gated) == models[0] == models[2]


def test_another_base_model_is_not_compared_blindly_or_ignored(gated):
    first = gated.report("run", "--set", "train.start_from=current")
    tiny.save_model(gated.folder / "other", tokenizer=tiny.tokenizer_for(tiny.CHATML), num_hidden_layers=3)
    second = gated.report("run", "--set", "train.start_from=current", "--set", "model=other")
    assert json.loads((Path(second["model"]) / "config.json").read_text())["num_hidden_layers"] == 3
    assert ("another tokenizer" in second["verdict"], current(gated)) == (True, first["model"])
