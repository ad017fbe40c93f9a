import torch

from headrace.models import Model
from headrace.tasks.evaluate import evaluate
from tests import tiny
from tests.support import sums
from tests.training.runs import interrupt, job_for, uninterrupted, weights


def test_an_unfinished_run_finishes_on_its_own_data_before_new_data_is_read(fresh, monkeypatch):
    job = job_for(fresh)
    whole = uninterrupted(job)
    interrupt(job, monkeypatch, 3)
    job.write("data.jsonl", sums(50))
    finished = job.report("run", "--set", "train.checkpoint_every=50")
    assert (finished["records"]["read"], weights(finished)) == (40, weights(whole))
    assert job.report("run")["records"]["read"] == 50


def test_an_unfinished_run_survives_a_fault_of_the_job_and_the_loss_of_its_source(fresh, monkeypatch):
    job = job_for(fresh)
    interrupt(job, monkeypatch, 3)
    (job.folder / "data.jsonl").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        assert "no CUDA device" in job.refusal("run", "--set", "train.device=cuda")
    assert "Continuing after step 2" in job.cli("run").err


def test_a_run_is_unfinished_until_its_model_is_scored(fresh, monkeypatch):
    job = job_for(fresh)

    def stopping(workspace, manifest, model=None):
        if model:
            raise KeyboardInterrupt
        return evaluate(workspace, manifest)

    with monkeypatch.context() as patch:
        patch.setattr("headrace.flows.train.evaluate", stopping)
        assert job.cli("run").code == 130
    job.write("data.jsonl", sums(50))
    assert job.report("run")["records"]["read"] == 40


def test_an_unfinished_run_keeps_the_hub_commit_that_it_began_on(fresh, monkeypatch):
    job = job_for(fresh)
    commits = {
        "old": job.folder / "model",
        "new": tiny.save_model(job.folder / "new", tokenizer=tiny.small_tokenizer(), initializer_range=0.1),
    }
    whole = uninterrupted(job)
    monkeypatch.setattr(Model, "location", property(lambda self: str(self.folder)))
    monkeypatch.setattr(Model, "with_weights", lambda self: self.folder)
    monkeypatch.setattr(
        "headrace.job.job.find_model",
        lambda name, folder, revision=None: Model(name, commits[revision or head], revision or head),
    )
    head = "old"
    interrupt(job, monkeypatch, 3)
    head = "new"
    assert weights(job.report("run")) == weights(whole)
