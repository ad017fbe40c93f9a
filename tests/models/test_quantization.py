"""QLoRA, 8-bit AdamW, and checkpoints that are stored quantized."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from headrace.models.quantization import import_bitsandbytes
from tests import tiny
from tests.support import sums
from tests.training.ranks import make_builder
from tests.training.runs import TRAIN, interrupt, logged, uninterrupted, weights

QLORA = {"quantize": "nf4", "lora": {"rank": 2}}


def job_with(fresh, **train):
    """Its matrices are just large enough for `bitsandbytes`, which leaves small ones alone."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.05}
    tiny.save_model(fresh.folder / "model", tokenizer=tiny.small_tokenizer(), **sizes)
    return fresh.job(sums(40), model="model", seq_len=96, holdout=0.2, train=TRAIN | {"steps": 4} | train)


@pytest.mark.parametrize(
    "train", [QLORA | {"precision": "bf16"}, {"optimizer": "adamw_8bit"}, QLORA | {"optimizer": "adamw_8bit"}]
)
def test_it_learns_as_the_plain_run_does_and_resumes_exactly(fresh, monkeypatch, train):
    job = job_with(fresh, **train, eval_every=1)
    interrupt(job, monkeypatch, 3)
    resumed = job.report("run")
    assert weights(resumed) == weights(uninterrupted(job))
    plain = job.report("run", "--set", "train.quantize=null", "--set", "train.optimizer=adamw")
    losses = [[line["loss"] for line in logged(each) if "loss" in line] for each in (resumed, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert losses[0] != losses[1]
    assert losses[0][-1] < 0.95 * losses[0][0]
    assert "quantization_config" not in json.loads(Path(resumed["model"], "config.json").read_text())


def test_the_frozen_matrices_take_4_bits_and_the_optimizer_8(fresh):
    job = job_with(fresh, **QLORA)
    learner = make_builder(job.file, job.store, job.manifest()).learner
    assert learner.module.model.model.layers[0].mlp.up_proj.base_layer.weight.nbytes == 64 * 128 // 2
    run = Path(job_with(fresh, optimizer="adamw_8bit").report("run")["model"]).parent
    state = load_file(next(run.glob("checkpoints/*/optimiser.safetensors")))
    assert state["model.layers.0.mlp.up_proj.weight/state1"].dtype == torch.uint8
    assert state["model.embed_tokens.weight/exp_avg"].dtype == torch.float32


def test_a_checkpoint_in_4_bits_trains_with_lora_and_is_saved_whole(fresh):
    job, folder = job_with(fresh), fresh.folder / "model"
    import_bitsandbytes()
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder)
    assert "Add `train.lora: {}`" in job.refusal("run")
    report = job.report("run", "--set", "train.lora.rank=2")
    assert report["metrics"]["after"]["loss"] < report["metrics"]["before"]["loss"]
    saved = transformers.AutoModelForCausalLM.from_pretrained(report["model"])
    assert type(saved.model.layers[0].mlp.up_proj) is torch.nn.Linear


def test_what_cannot_work_is_refused_with_its_reason(fresh, monkeypatch):
    job = job_with(fresh, **QLORA)
    assert "needs an adapter" in job.refusal("run", "--set", "train.lora=null")
    assert "fsdp" in job.refusal("run", "--set", "train.parallel=fsdp", "--set", "train.devices=2")
    with monkeypatch.context() as patch:
        patch.setattr("headrace.models.quantization.find_spec", lambda _: None)
        assert "`quantize` extra" in job.refusal("run")
    config = json.loads((file := job.folder / "model/config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq", "bits": 4}}))
    assert "is quantized by awq" in job.refusal("run")


@pytest.mark.parametrize("dropout", [0, 0.1], ids=["fused", "plain"])
def test_the_correction_brings_the_quantized_model_nearer_to_the_original(fresh, monkeypatch, dropout):
    job = job_with(fresh, quantize="nf4", lora={"rank": 2, "dropout": dropout})
    ids = torch.tensor([tiny.small_tokenizer().encode("It is the user and the assistant.")])
    expected = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "model")(ids).logits

    def error():
        model = make_builder(job.file, job.store, job.manifest()).learner.module.eval()
        return (model(ids).logits - expected).norm()

    corrected = error()
    monkeypatch.setattr("headrace.plugins.language.model.correct_quantization", lambda *_: None)
    assert corrected < 0.8 * error()
