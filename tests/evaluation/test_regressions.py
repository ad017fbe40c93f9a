"""The ways in which a worse model could become current."""

import shutil
from pathlib import Path

import pytest

from headrace.runs.history import History
from tests.evaluation.nights import CONTINUING, TRAIN, current, two_tests
from tests.plugins.test_kinds import RECORDS
from tests.releases.record import OWN_KEYS
from tests.support import sums
from tests.training.runs import interrupt


@pytest.fixture
def job(fresh):
    return fresh.job(sums(60), seq_len=96, holdout=0.3, train=TRAIN)


def test_a_ruined_source_is_refused_though_a_larger_one_improves(fresh):
    job = two_tests(fresh, gate={"metric": "loss", "significant": True})
    first = job.report("run")
    job.write("data.jsonl", sums(80))
    second = job.report("run")
    assert (second["promoted"], current(job)) == (False, first["model"])
    checks = [(check["source"], check["passed"]) for check in second["gate"]["checks"]]
    assert checks == [(None, True), ("poems", False)]

    rows = {row["source"]: row for row in second["comparison"]}
    before, after = (first["metrics"][phase]["sources"]["poems"]["loss"] for phase in ("before", "after"))
    assert (rows["poems"]["base"], rows["poems"]["current"]) == pytest.approx((before, after))
    cells = [f"{rows['poems'][model]:.4f}" for model in ("base", "current", "new")]
    assert " ".join(["poems: loss 12", *cells]) in " ".join(job.cli("run").out.split())
    assert "loss on poems" in Path(second["report"]).read_text()

    allowed = "gate=[{significant: true}, {source: poems, margin: -9}]"
    assert job.report("run", "--set", allowed)["model"] == second["model"] == current(job)


@pytest.mark.parametrize("holdout", [0.3, 0.04])
def test_without_a_gate_a_plainly_worse_model_is_refused_and_with_false_it_is_not(job, holdout):
    job.job(seq_len=96, holdout=holdout, train=TRAIN)
    good = job.report("run")
    ruined = job.report("run", "--set", "train.lr=3")
    assert (ruined["promoted"], current(job)) == (False, good["model"])
    assert "plainly worse" in ruined["verdict"]
    assert job.report("run", "--set", "train.lr=3", "--set", "gate=false")["promoted"]
    assert "the gate has changed" in job.report("history")["runs"][1]["settings"]


def test_one_held_out_record_is_not_significant(job):
    job.write("test.jsonl", sums(1, 500))
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    report = job.job(sources=sources, seq_len=96, train=TRAIN, gate={"significant": True}).report("run")
    assert (report["promoted"], report["gate"]["gain"] > 0, report["gate"]["interval"]) == (False, True, None)
    assert "1 independent record can show no gain" in report["verdict"]


def test_data_that_comes_back_is_learnt_from_the_current_model(job):
    models = []
    for start in (0, 100, 200, 0, 0):
        models.append(job.job(sums(40, start), seq_len=96, train=CONTINUING).report("run")["model"])
    assert (len(set(models)), current(job)) == (4, models[3])
    assert f"started_from: {Path(models[2]).parent.name}" in Path(models[3], "README.md").read_text().replace(
        "'", ""
    )


def test_a_margin_below_zero_is_measured_from_the_best_model_even_after_gc(job):
    def night(steps, gate):
        job.job(seq_len=96, holdout=0.3, train=TRAIN | {"steps": steps}, gate=gate)
        return job.report("run")

    losses = {steps: night(steps, {"at_most": 0})["metrics"]["after"]["loss"] for steps in (10, 8, 7, 6, 5)}
    margin = losses[10] - (losses[6] + losses[5]) / 2
    assert losses[6] - losses[5] > margin
    for steps in (10, 8, 7, 6):
        assert night(steps, {"margin": margin})["promoted"]
    job.report("gc", "--keep", 1)
    last = night(5, {"margin": margin})
    assert (last["promoted"], last["gate"]["incumbent"]) == (False, pytest.approx(losses[10]))
    assert "the best model promoted so far" in last["verdict"]


@pytest.mark.parametrize("command", ["run", "train"])
def test_a_run_whose_records_were_removed_is_finished_but_not_promoted(job, monkeypatch, command):
    job.write("d/good.jsonl", sums(60))
    job.job(sources=["d"], seq_len=96, holdout=0.3, train=TRAIN)
    good = job.report("run")
    bad = job.write("d/bad.jsonl", sums(30, 100))
    interrupt(job, monkeypatch, 3)
    bad.unlink()
    finished = job.report(command)
    assert (finished["records"]["read"], finished["promoted"], current(job)) == (90, False, good["model"])
    assert "no longer hold" in finished["verdict"]
    assert not job.report("train", "--set", "gate=false")["promoted"]
    assert job.report("run")["model"] == good["model"] == current(job)


def test_abandon_discards_an_unfinished_run_and_no_other(job, monkeypatch):
    good = job.report("run")
    job.write("data.jsonl", sums(70))
    interrupt(job, monkeypatch, 3)
    (run,) = job.report("abandon")["runs"]
    assert ((job.store / "runs" / run).exists(), current(job)) == (False, good["model"])
    assert "no unfinished run" in job.cli("abandon").out
    job.write("data.jsonl", sums(80))
    assert job.report("run")["records"]["read"] == 80


@pytest.mark.parametrize("damage", ["zeroed", "truncated"])
def test_a_damaged_model_is_not_trained_from_compared_or_promoted(job, damage):
    job.job(seq_len=96, holdout=0.3, train=CONTINUING)
    first = job.report("run")
    job.write("data.jsonl", sums(70))
    second = job.report("run")
    weights = Path(second["model"], "model.safetensors")
    data = weights.read_bytes()
    weights.write_bytes(data[:-3000] + bytes(3000 * (damage == "zeroed")))

    job.write("data.jsonl", sums(80))
    for flags in ([], ["--set", "train.start_from=base"], ["--set", "gate=false"]):
        assert "model.safetensors does not match its digest. Restore" in job.refusal("run", *flags)
    assert "is damaged" in job.refusal("promote", "--pin")
    job.report("promote")
    assert current(job) == first["model"]
    assert "is damaged" in job.refusal("promote", second["model"])
    assert job.report("run")["promoted"]


def test_a_pinned_model_stays_until_it_is_unpinned(job):
    first, _ = (job.report("run", "--set", f"train.steps={steps}") for steps in (2, 3))
    assert "--pin" in job.cli("promote").out
    assert job.report("promote", "--pin")["pinned"]
    better = job.report("run")
    assert (better["gate"]["passed"], better["promoted"], current(job)) == (True, False, first["model"])
    assert ("is pinned" in better["verdict"], job.report("status")["pinned"]) == (True, True)
    assert (job.report("promote", "--unpin")["pinned"], current(job)) == (False, first["model"])
    assert job.report("run")["model"] == better["model"] == current(job)
    assert "not both" in job.refusal("promote", "--pin", "--unpin")


def test_no_promote_only_trains_and_scores(job):
    tried = job.report("run", "--no-promote")
    assert (tried["promoted"], tried["current"], len(tried["comparison"])) == (False, None, 1)
    assert "No model is current" in job.refusal("promote", "--pin")
    assert job.report("run")["model"] == tried["model"] == current(job)
    assert not job.report("run", "--no-promote", "--set", "train.steps=8")["promoted"]


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ("true", "a list of them, or false"),
        ("[]", "a list of them, or false"),
        ("[loss]", "gate[0]: expected a mapping"),
        ("[{}, {sorce: a}]", "source"),
        ("{source: data}", "no source named 'data'"),
        ("{tolerance: 5}", "tolerance"),
        ("{at_most: 1, at_least: 2}", "no model could pass"),
    ],
)
def test_a_wrong_gate_is_refused(job, gate, message):
    assert message in job.refusal("prepare", "--set", f"gate={gate}")


@pytest.mark.parametrize("kinds", [("chat", "music", "retrieval"), ("retrieval", "music", "chat")])
def test_a_job_without_a_gate_can_change_its_kind_and_model(fresh, small, bert, t5, kinds):
    for kind in kinds:
        fresh.model = {"chat": small, "music": t5, "retrieval": bert}[kind]
        own = OWN_KEYS.get(kind, {})
        report = fresh.job(RECORDS[kind], kind=kind, seq_len=96, holdout=0.2, train=TRAIN | own).report("run")
        assert report["promoted"]
    assert "cannot be compared with the current model" in report["verdict"]


def test_a_tolerance_at_its_default_changes_no_verdict(job):
    job.job(seq_len=96, holdout=0.3, train=TRAIN, gate={"metric": "loss"})
    job.report("run", "--set", "train.steps=9")
    refused = job.report("run", "--set", "train.steps=8")
    again = job.report("run", "--set", "train.steps=8", "--set", "gate.tolerance=0.05")
    assert (again["promoted"], again["verdict"]) == (False, refused["verdict"])


def test_a_promotion_that_a_crash_cut_short_does_not_replace_a_better_model(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(History, "promote", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job.cli("run")
    best = job.report("run", "--set", "train.steps=12")
    assert (job.report("run")["promoted"], current(job)) == (False, best["model"])


@pytest.mark.parametrize("train", [TRAIN, CONTINUING])
def test_a_removed_current_model_is_trained_again_but_not_replaced_unasked(job, train):
    model = job.job(seq_len=96, holdout=0.3, train=train).report("run")["model"]
    job.report("run", "--set", "train.lr=3")
    shutil.rmtree(model)
    assert "is missing" in job.cli("status").err
    assert "is missing. Restore" in job.refusal("run", "--set", "train.steps=1")
    assert job.report("run")["model"] == model == current(job)
    shutil.rmtree(model)
    (job.store / "jobs/job/current").unlink()
    assert job.report("run", "--set", "train.steps=1")["promoted"]


def test_a_ruined_model_is_refused_though_the_current_one_has_seen_every_record(job):
    job.job(sums(20), seq_len=96, holdout=0, train=TRAIN | {"steps": 12}).report("run")
    ruined = job.report("run", "--set", "holdout=0.3", "--set", "train.lr=3")
    assert (ruined["promoted"], ruined["gate"]["against"]) == (False, "the base model")


def test_a_model_that_a_person_went_back_from_is_no_rival(job):
    first, _ = (job.report("run", "--set", f"train.steps={steps}") for steps in (2, 12))
    job.report("promote", first["model"])
    assert job.report("run", "--set", "gate={margin: -0.02}")["promoted"]


def test_a_night_keeps_its_outcome_and_scores_when_its_model_is_judged_again(job):
    for steps in (2, 8):
        job.report("run", "--set", f"train.steps={steps}")
    before = job.report("history")["runs"][0]
    assert not job.report("run", "--set", "train.steps=2")["promoted"]
    after = job.report("history")["runs"][0]
    assert after | {"events": []} == before
    assert [event["text"].startswith("A later verdict: The gate refused") for event in after["events"]] == [
        True
    ]


def test_abandon_clears_a_marker_whose_run_is_gone(job, monkeypatch):
    interrupt(job, monkeypatch, 3)
    (run_file,) = job.store.glob("runs/*/run.json")
    shutil.rmtree(run_file.parent)
    job.write("data.jsonl", sums(80))
    assert job.report("abandon")["runs"] == [run_file.parent.name]
    assert job.report("run")["records"]["read"] == 80


def test_a_ruined_first_model_of_a_job_without_a_gate_gets_a_warning(job):
    result = job.cli("run", "--set", "train.lr=3")
    assert (result.code, "for the base model" in result.err, "plainly worse" in result.err) == (0, True, True)


def test_a_promote_that_fails_moves_nothing(job):
    first, second = (job.report("run", "--set", f"train.steps={steps}") for steps in (2, 3))
    assert "is empty" in job.refusal("promote", "")
    assert "number of a night" in job.refusal("promote", "1")
    (job.store / "jobs/job/pins.json").write_text("")
    assert "which unpins" in job.refusal("promote", first["model"])
    assert current(job) == second["model"]
