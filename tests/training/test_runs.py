import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import headrace
from headrace.models import Model
from headrace.settings.job import Training
from headrace.store.paths import hold_lock
from headrace.tasks.evaluate import evaluate
from headrace.training.optimizer import Optimizer, compute_lr
from tests import tiny
from tests.support import sums

TRAIN = {
    "steps": 7,
    "rows_per_step": 2,
    "lr": 0.01,
    "checkpoint_every": 2,
    "keep_checkpoints": 2,
    "device": "cpu",
}


def job_for(fresh, **train):
    tiny.save_model(fresh.folder / "model", tokenizer=tiny.small_tokenizer(), attention_dropout=0.3)
    return fresh.job(sums(40), model="model", seq_len=96, holdout=0.2, train=TRAIN | train)


def weights(report):
    return (Path(report["model"]) / "model.safetensors").read_bytes()


def logged(report):
    return [
        json.loads(line) for line in (Path(report["model"]).parent / "metrics.jsonl").read_text().splitlines()
    ]


def interrupt(job, monkeypatch, at):
    original = Optimizer.step

    def step(self, number):
        if number == at:
            raise KeyboardInterrupt
        return original(self, number)

    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "step", step)
        assert job.cli("run").code == 130


def uninterrupted(job):
    store, job.store = job.store, job.folder / "other"
    report = job.report("run")
    job.store = store
    return report


@pytest.mark.parametrize("train", [{}, {"lora": {"rank": 2, "dropout": 0.2}}, {"init": "random"}])
def test_an_interrupted_run_reaches_the_same_weights_with_dropout_on(fresh, monkeypatch, train):
    job = job_for(fresh, **train)
    for step in (1, 3, 6):
        interrupt(job, monkeypatch, step)
    result = job.cli("run", "--json")
    assert "Continuing after step 6 of 7" in result.err
    resumed, whole = json.loads(result.out), uninterrupted(job)
    assert weights(resumed) == weights(whole)
    assert [line["loss"] for line in logged(resumed)] == [line["loss"] for line in logged(whole)]
    assert sorted(path.name for path in Path(resumed["model"]).with_name("checkpoints").iterdir()) == [
        "step-00000004",
        "step-00000006",
    ]


KILLED_WHILE_SAVING = """
import os, signal, sys
from headrace.cli.main import main
from headrace.training import checkpoints
save = checkpoints.save_file
def dying(tensors, path):
    save(tensors, path)
    if "00004" in str(path):
        os.kill(os.getpid(), signal.SIGKILL)
checkpoints.save_file = dying
main(sys.argv[1:])
"""


def test_a_run_killed_while_saving_continues_from_the_checkpoint_before(fresh):
    job = job_for(fresh)
    arguments = job.arguments("run", "--direct", "--workers", 1)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *arguments]).returncode == -signal.SIGKILL
    )
    result = job.cli("run", "--json")
    assert "Continuing after step 2" in result.err
    assert weights(json.loads(result.out)) == weights(uninterrupted(job))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]]
)
def test_a_truncated_or_altered_checkpoint_is_passed_over(fresh, monkeypatch, damage):
    job = job_for(fresh)
    interrupt(job, monkeypatch, 5)
    file = next(job.store.glob("runs/*/checkpoints/step-00000004/optimiser.safetensors"))
    file.write_bytes(damage(file.read_bytes()))
    assert "Continuing after step 2" in job.cli("run").err


def test_an_unfinished_run_finishes_on_its_own_data_before_new_data_is_read(fresh, monkeypatch):
    job = job_for(fresh)
    whole = uninterrupted(job)
    interrupt(job, monkeypatch, 3)
    job.write("data.jsonl", sums(50))
    finished = job.report("run", "--set", "train.checkpoint_every=50")
    assert (finished["records"]["read"], weights(finished)) == (40, weights(whole))
    assert job.report("run")["records"]["read"] == 50


def test_a_run_that_has_finished_or_is_running_is_not_started_again(fresh, monkeypatch):
    job = job_for(fresh)
    first = job.report("run")
    monkeypatch.setattr(Optimizer, "step", None)
    assert job.report("run") == first | {"parts": {"built": 0, "reused": 1}}
    shutil.rmtree(first["model"])
    with hold_lock(Path(first["model"]).with_name("lock")):
        result = job.cli("run")
    assert result.code == 1
    assert "Another process is training this run" in result.err


def test_other_settings_or_weights_make_another_run(fresh):
    job = job_for(fresh, steps=1)
    models = {job.report("run")["model"], job.report("run", "--set", "train.lr=0.02")["model"]}
    tiny.save_model(
        job.folder / "model", tokenizer=tiny.small_tokenizer(), attention_dropout=0.3, initializer_range=0.1
    )
    assert len(models | {job.report("run")["model"]}) == 3


def test_the_result_loads_with_its_tokenizer_template_and_stop_token(fresh):
    tiny.save_model(fresh.folder / "base", tokenizer=tiny.tokenizer_for(tiny.CHATML))
    template = fresh.write("t.jinja", "Hello. " + tiny.CHATML).read_text()
    report = fresh.job(
        sums(9), model="base", chat_template="t.jinja", train=TRAIN | {"lora": {"rank": 2}}
    ).report("run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(report["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(report["model"])
    assert tokenizer.chat_template == template
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<eos>", "<|im_end|>"]

    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(fresh.folder / "base")
    ids = torch.tensor(fresh.ids()[:1])
    untrained = base(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, Path(report["model"]) / "adapter")(ids).logits
    assert torch.allclose(model(ids).logits, adapted, atol=1e-4)
    assert not torch.allclose(untrained, adapted, atol=1e-2)


def test_whoever_may_read_the_store_may_read_its_weights(fresh):
    before = os.umask(0o027)
    try:
        run = Path(job_for(fresh, steps=2).report("run")["model"]).parent
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in run.rglob("*.safetensors")] == [0o640] * 3


def test_random_weights_need_only_a_configuration(fresh):
    job = job_for(fresh, init="random")
    (job.folder / "model" / "model.safetensors").unlink()
    assert load_file(Path(job.report("run")["model"]) / "model.safetensors")
    assert "cannot load" in job.refusal("run", "--set", "train.init=pretrained")


def test_evaluation_is_the_mean_loss_of_each_source(fresh):
    fresh.write("b.jsonl", sums(30, 100))
    metrics = fresh.job(sums(30), sources=["data.jsonl", "b.jsonl"], holdout=0.3, seq_len=96).report(
        "evaluate"
    )["metrics"]
    model = transformers.AutoModelForCausalLM.from_pretrained(fresh.model)
    losses = {"data.jsonl": [], "b.jsonl": []}
    for sample in (each for each in fresh.inspect() if each["split"] == "held_out"):
        ids = torch.tensor(sample["input_ids"][:-1])  # without the newline after the stop token
        count = len(tiny.small_tokenizer()(sample["trained"][0])["input_ids"])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses[sample["source"]] += each[-count:].tolist()
    for name, values in losses.items():
        assert metrics["sources"][name]["loss"] == pytest.approx(
            sum(values) / len(values), rel=1e-2 if torch.cuda.is_available() else 1e-5
        )
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


def test_nothing_held_out_gives_a_warning_and_null_metrics(fresh):
    result = fresh.job(sums(9), train={"epochs": 2, "rows_per_step": 1}, seq_len=2048).cli("run", "--json")
    report = json.loads(result.out)
    assert "Nothing is held out" in result.err
    assert (report["steps"], report["metrics"]["after"]["loss"]) == (2, None)


def test_a_model_with_another_tokenizer_is_not_scored(fresh, smol):
    assert "another tokenizer" in job_for(fresh).refusal("evaluate", "--model", smol)


def test_divergence_names_the_step_and_its_records(fresh):
    job = job_for(fresh, lr=1e30)
    step, records = re.search(r"diverged at step (\d+):.* records: (.*)\.", job.refusal("run")).groups()
    loader = headrace.load(job.manifest(), rows_per_step=2)
    loader.seek(int(step) - 1)
    batch, by_record = next(iter(loader)), {each["record"]: each["input_ids"] for each in job.inspect()}
    rows = zip(batch["input_ids"], batch["lengths"], strict=True)
    expected = [ids.tolist() for row, sizes in rows for ids in row[: sum(sizes)].split(sizes)]
    assert [by_record[record] for record in records.split(", ")] == expected


def test_progress_reaches_the_terminal_and_the_tracker(fresh):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = job_for(fresh, tracker="tensorboard", eval_every=3).cli("run", "--json")
    assert all(word in result.err for word in ("step 7/7", "loss", "lr", "tokens/s", "GiB", "left", "epochs"))
    report = json.loads(result.out)
    events = EventAccumulator(str(next(Path(report["model"]).with_name("tensorboard").iterdir()))).Reload()
    losses = [line["loss"] for line in logged(report) if "loss" in line]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    assert [event.step for event in events.Scalars("held_out/loss")] == [3, 6]


def test_the_rate_warms_up_and_then_decays():
    rates = [compute_lr(Training(lr=1, warmup=0.2, decay="linear"), step, 10) for step in range(10)]
    assert rates == pytest.approx([0.5, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8])
    assert compute_lr(Training(lr=1, warmup=0), 5, 10) == pytest.approx(0.5)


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
    for module in ("job.job", "runs.unfinished"):
        monkeypatch.setattr(
            f"headrace.{module}.find_model",
            lambda name, folder, revision=None: Model(name, commits[revision or head], revision or head),
        )
    head = "old"
    interrupt(job, monkeypatch, 3)
    head = "new"
    assert weights(job.report("run")) == weights(whole)


def test_a_change_that_no_batch_shows_trains_nothing(fresh):
    fresh.write("d/a.jsonl", sums(9))
    first = fresh.job(sources=["d"], train={"steps": 1}).report("run")
    fresh.write("d/README.md", "About the data.")
    second = fresh.report("run")
    assert (first["manifest"] != second["manifest"], first["model"]) == (True, second["model"])


def test_a_generation_config_that_cannot_be_saved_does_not_cost_the_run(fresh):
    job = job_for(fresh, steps=1)
    job.write("model/generation_config.json", json.dumps({"temperature": 0.6}))
    saved = transformers.GenerationConfig.from_pretrained(job.report("run")["model"])
    assert (saved.temperature, saved.do_sample) == (0.6, True)


def test_a_misspelt_lora_module_is_refused(fresh):
    assert "Did you mean 'v_proj'?" in job_for(fresh, lora={"modules": ["q_proj", "v_prog"]}).refusal("run")
