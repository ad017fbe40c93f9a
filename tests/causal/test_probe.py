"""Models whose positions or scaling differ from Llama's, and a probe that rounding does not sway."""

import logging

import pytest
import torch
import transformers

from headrace.causal.forward import Forward
from tests import tiny
from tests.causal.test_gradients import check_against_reference, job_with

LONGROPE = {
    "max_position_embeddings": 128,
    "original_max_position_embeddings": 36,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [4.0, 9.0]},
}
LLAMA_4 = {
    "intermediate_size_mlp": 32,
    "num_local_experts": 2,
    "no_rope_layers": [1, 0],
    "floor_scale": 48,
    "attn_scale": 2.0,
    "router_aux_loss_coef": 0.0,
}


@pytest.mark.parametrize("min_saved_fraction", [0, 2], ids=["trees", "rows"])
@pytest.mark.parametrize(("architecture", "settings"), [("phi3", LONGROPE), ("llama4_text", LLAMA_4)])
def test_a_long_sample_or_pass_does_not_change_the_gradient_of_others(
    fresh, architecture, settings, min_saved_fraction, monkeypatch
):
    monkeypatch.setattr("headrace.plugins.language.cutting._MIN_SAVED_FRACTION", {"cpu": min_saved_fraction})
    check_against_reference(job_with(fresh, architecture, settings, device="cpu"))


def test_llama_4_trains_with_the_default_lora(fresh):
    assert job_with(fresh, "llama4_text", LLAMA_4, lora={}, steps=1).report("run")["steps"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_decides_alike_in_every_precision(dtype):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=99, initializer_range=0.5, **sizes)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    assert str(Forward(model, 64)) == "LlamaForCausalLM packs samples, and computes shared prefixes once."
    assert model.lm_head.weight.dtype == dtype

    def leak(_, inputs, output):
        """Far less than bf16 would round away."""
        return output + 1e-4 * output.roll(1, 1) * (torch.arange(output.shape[1]) > 0)[:, None]

    model.model.layers[0].mlp.register_forward_hook(leak)
    assert not Forward(model, 64).is_packing_safe


def test_a_run_logs_what_the_probe_has_decided(fresh, caplog):
    caplog.set_level(logging.INFO, "headrace")
    tiny.save_model(fresh.folder / "model", tokenizer=tiny.small_tokenizer())
    result = job_with(fresh, "llama", {"attention_dropout": 0.1}, steps=1).cli("run")
    assert "computes shared prefixes for each: training draws random numbers" in result.err
