"""The loop's loss and gradient, against the plain model on one sample at a time."""

import json

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from headrace.causal.forward import Forward
from headrace.causal.micro_batch import MicroBatch
from headrace.training.optimizer import accumulate_gradients
from tests import tiny
from tests.support import chat, sums
from tests.torchrun import torchrun
from tests.training.ranks import make_builder

MODELS = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 9},
    "granite": {"logits_scaling": 4.0},
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.0},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
UNPACKED = ("gemma2", "lfm2")
RECORDS = [*sums(12), chat("q", {"role": "assistant", "content": "heavy", "weight": 3})]


def job_with(fresh, architecture, settings=None, **train):
    tiny.save_model(
        fresh.folder / "model", architecture, tiny.small_tokenizer(), **settings or MODELS[architecture]
    )
    return fresh.job(RECORDS, model="model", seq_len=128, train={"rows_per_step": 3, **train})


def reference(folder, batch):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    total = count = 0
    for row, sizes in enumerate(batch["lengths"]):
        split = (batch[key][row, : sum(sizes)].split(sizes) for key in ("input_ids", "loss_weights"))
        for ids, weights in zip(*split, strict=True):
            total += cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none") @ weights[1:]
            count += int((weights > 0).sum())
    (total / count).backward()
    return total.item() / count, {name: p.grad for name, p in model.named_parameters()}


def check_against_reference(job, tolerance=1e-4):
    builder = make_builder(job.file, job.store, job.manifest())
    batch = next(iter(builder.loader("train")))
    assert max(map(len, batch["lengths"])) > 1
    builder.learner.module.train()
    metrics = accumulate_gradients(builder.learner, batch, 0, builder.setup.ranks)
    loss, gradients = reference(job.folder / "model", batch)
    assert metrics["loss"] == pytest.approx(loss, rel=tolerance)
    for name, parameter in builder.learner.module.named_parameters():
        assert (parameter.grad.cpu() - gradients[name]).norm() <= tolerance * gradients[name].norm() + 1e-6, (
            name
        )
    return metrics


@pytest.mark.parametrize("min_saved_fraction", [0, 2], ids=["trees", "rows"])
@pytest.mark.parametrize("architecture", MODELS)
def test_packed_rows_give_the_loss_and_gradient_of_their_samples_alone(
    fresh, architecture, min_saved_fraction, caplog, monkeypatch
):
    monkeypatch.setattr("headrace.plugins.language.cutting._MIN_SAVED_FRACTION", {"cpu": min_saved_fraction})
    check_against_reference(job_with(fresh, architecture, device="cpu"))
    assert ("runs unpacked" in caplog.text) == (architecture in UNPACKED)


@pytest.mark.parametrize("train", [{"micro_rows": 1}, {"micro_rows": 2, "activation_checkpointing": True}])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_accumulation_checkpointing_and_chunked_logits_change_nothing(
    fresh, architecture, train, monkeypatch
):
    monkeypatch.setattr("headrace.plugins.language.logprobs.MAX_LOGITS_PER_CHUNK", {"cpu": 1500})
    check_against_reference(job_with(fresh, architecture, device="cpu", **train))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_cuda_kernel_gives_the_gradient_to_within_bf16(fresh, caplog):
    check_against_reference(job_with(fresh, "llama", {"head_dim": 64}, device="cuda"), tolerance=0.08)
    assert "runs unpacked" not in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_changing_one_sample_leaves_the_logits_of_the_next_unchanged(fresh, architecture):
    model = transformers.AutoModelForCausalLM.from_pretrained(job_with(fresh, architecture).folder / "model")
    forward = Forward(model, 128)
    weights = torch.tensor([0, 0, 0, 0, 1, 1])
    with forward.attention():
        first, second = (
            forward(MicroBatch(torch.tensor([*a, 7, 8, 9]), weights, [3, 3])).values
            for a in ([1, 2, 3], [4, 5, 6])
        )
    assert forward.is_packing_safe
    assert torch.equal(first, second)


def test_a_mixture_of_experts_adds_its_router_loss(fresh, monkeypatch):
    monkeypatch.setattr("headrace.plugins.language.cutting._MIN_SAVED_FRACTION", {"cpu": 2, "cuda": 2})
    job = job_with(fresh, "mixtral", {"num_local_experts": 4, "router_aux_loss_coef": 0.5}, rows_per_step=1)
    builder = make_builder(job.file, job.store, job.manifest())
    batch = next(batch for batch in builder.loader("train"))
    builder.learner.module.train()
    metrics = accumulate_gradients(builder.learner, batch, 0, builder.setup.ranks)

    model = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "model")
    inputs = {
        key: batch[key][:, : sum(batch["lengths"][0])] for key in ("input_ids", "position_ids", "labels")
    }
    expected = model(**inputs, output_router_logits=True, use_cache=False)
    assert metrics["router_loss"] == pytest.approx(0.5 * expected.aux_loss.item(), rel=1e-4)
    without = reference(job.folder / "model", batch)[1]
    gate = next(name for name in without if "gate" in name and "proj" not in name)
    assert not torch.allclose(builder.learner.module.get_parameter(gate).grad.cpu(), without[gate], atol=1e-4)


def test_losses_are_divided_by_the_whole_step_on_any_number_of_ranks(fresh):
    """One rank has one token of loss 4, one has three of loss 2, and one has only a filler."""
    job = job_with(fresh, "llama", micro_rows=1, device="cpu")
    torchrun(3, "tests.training.ranks", job.file, job.store, job.manifest(), job.folder / "out")

    results = [json.loads((job.folder / f"out.{rank}").read_text()) for rank in range(3)]
    assert [each["known losses"] for each in results] == pytest.approx([2.5] * 3)
    assert results[0]["known losses alone"] == pytest.approx(2.5)
    builder = make_builder(job.file, job.store, job.manifest())
    loss, gradients = reference(job.folder / "model", next(iter(builder.loader("train"))))
    for each in results:
        assert each["loss"] == pytest.approx(loss, rel=1e-5)
        assert each["norms"] == pytest.approx([float(g.norm()) for g in gradients.values()], rel=1e-4)
