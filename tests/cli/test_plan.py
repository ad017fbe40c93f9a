"""`headrace plan`, and the jobs for large models that the manual shows."""

import json
import re

import pytest
import transformers
import yaml

from headrace.cli.main import main
from tests.models.test_quantization import job_with
from tests.plugins.music.data import tunes
from tests.plugins.retrieval.data import pairs
from tests.support import ROOT, sums

PAGE = (ROOT / "docs/how-to/train-a-large-model.md").read_text()
JOBS = [yaml.safe_load(block) for block in re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)]
QWEN3_8B = transformers.Qwen3Config(
    num_hidden_layers=36, hidden_size=4096, intermediate_size=12288, num_key_value_heads=8, vocab_size=151936
)


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Plans a job whose folder has the model's configuration, and neither weights nor data."""
    monkeypatch.chdir(tmp_path)
    QWEN3_8B.save_pretrained("Qwen/Qwen3-8B")

    def run(job, *flags, code=0):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        assert main(["plan", "job.yaml", *flags]) == code
        assert not (tmp_path / ".headrace").exists()
        return capsys.readouterr()

    return run


def test_the_manual_shows_what_plan_prints_for_its_jobs(plan):
    shown = re.findall(r"headrace plan job.yaml (.*?)\n```\s*```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(JOBS) == len(shown) == 2
    for job, (flags, text) in zip(JOBS, shown, strict=True):
        assert text in plan(job, *flags.split()).out
        result = json.loads(plan(job, *flags.split(), "--json").out)
        assert (result["fits"], result["parameters"]) == (True, 8_190_735_360)
        assert result["peak_bytes"] == sum(result["parts"].values())


def test_a_job_that_does_not_fit_gets_settings_that_do(plan):
    job, flags = JOBS[0] | {"train": {"device": "cuda"}}, ["--memory", "16GiB", "--json"]
    result = json.loads(plan(job, *flags).out)
    assert not result["fits"]
    assert result["peak_bytes"] > 16 * result["parameters"]
    (settings,) = [each["set"] for each in result["alternatives"] if each["fits"]]
    assert "train.quantize=nf4" in settings
    assert json.loads(plan(job, *flags, *(f"--set={each}" for each in settings)).out)["fits"]
    assert "None of them fits" in plan(job, "--memory", "2GiB").out
    assert "Give a unit" in plan(job, "--memory", "24", code=2).err


def test_retrieval_and_music_are_planned_too(search, music):
    assert music.job(tunes(3), seq_len=128).report("plan")["parts"]["activations"]
    search.job(pairs(9, 1), seq_len=64).prepare()
    assert search.report("plan")["sample_tokens"] == 64


@pytest.mark.parametrize(("job", "changes"), list(zip(JOBS, [{}, {"devices": 2}], strict=True)))
def test_the_manuals_jobs_run_with_a_tiny_model_on_the_cpu(job, changes, fresh):
    job_with(fresh).write("tickets/a.jsonl", sums(40))
    train = job["train"] | changes | {"device": "cpu", "epochs": None, "steps": 2, "lr": 0.01}
    fresh.job(**job | {"model": "model", "seq_len": 96, "holdout": 0.2, "train": train})
    metrics = fresh.report("run")["metrics"]
    assert metrics["after"]["loss"] < metrics["before"]["loss"]
    assert fresh.report("plan")["sample_tokens"] < 96
