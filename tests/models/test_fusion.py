"""The fused modules, against the model's own."""

import copy

import pytest
import torch
import transformers

from headrace.models import products
from headrace.models.fusion import fuse_modules
from headrace.models.lora import apply_lora
from headrace.settings.job import Lora

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def gradients(model, dtype):
    """Those of two passes, so that the second adds to the first."""
    for ids in torch.arange(24).view(2, 1, 12) % 7:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            model(ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("lora", [None, Lora(rank=2)], ids=["full", "lora"])
@pytest.mark.parametrize(("architecture", "fused"), [("qwen2", 2), ("llama", 2), ("gemma", 0)])
def test_fusing_changes_no_gradient(architecture, fused, lora, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(products, "prefers_onednn", torch.backends.mkldnn.is_available)
    keys = {"vocab_size": 9, "pad_token_id": 3, "num_key_value_heads": 2, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **SIZES, **keys, head_dim=4)
    plain = transformers.AutoModelForCausalLM.from_config(config)
    apply_lora(plain, lora)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, float(parameter.ndim == 1), 0.2)
    model = copy.deepcopy(plain)
    fuse_modules(model, is_sharded=False)

    layer = model.model.layers[0]
    assert sum("forward" in vars(module) for module in (layer.mlp, layer.input_layernorm)) == fused
    assert "forward" in vars(layer.self_attn.q_proj)
    actual, expected = gradients(model, dtype), gradients(plain, None)
    assert actual.keys() == expected.keys()
    differences = torch.cat([(actual[name] - expected[name]).flatten() for name in expected])
    assert differences.norm() <= tolerance * torch.cat([each.flatten() for each in expected.values()]).norm()


def test_an_update_below_the_rounding_of_bf16_reaches_the_output():
    torch.manual_seed(0)
    model = apply_lora(
        torch.nn.Sequential(torch.nn.Linear(64, 512, False)).bfloat16(), Lora(rank=2, modules=["0"])
    )
    fuse_modules(model, is_sharded=False)
    layer, inputs = model.base_model.model[0], torch.randn(512, 64).bfloat16()
    torch.nn.init.normal_(layer.lora_B["default"].weight, std=2e-4)
    update = inputs.float() @ layer.get_delta_weight("default").T
    change = layer(inputs) - inputs.float() @ layer.base_layer.weight.float().T
    assert ((change * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.1)
