"""The plan's counts against real models, and the properties of the passes that it chooses."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from headrace.causal.micro_batch import MicroBatch
from headrace.models.lora import apply_lora
from headrace.models.memory import GIB, MemoryPlan, Workload
from headrace.models.passes import Passes
from headrace.models.resolve import find_model
from headrace.models.shape import ModelShape
from headrace.settings.job import Execution, Lora, Training
from tests import tiny

LLAMA = transformers.LlamaConfig(num_hidden_layers=4)
SHAPE = ModelShape.count(lambda: transformers.LlamaForCausalLM(LLAMA))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("lora", [Lora(), Lora(rank=3, modules=["o_proj"])])
def test_the_configuration_alone_gives_the_counts_of_the_real_model(tmp_path, architecture, lora):
    tiny.save_model(tmp_path, architecture, tiny.small_tokenizer())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    shape = ModelShape.from_config(transformers.AutoModelForCausalLM, find_model(str(tmp_path), tmp_path))
    assert (shape.weights, shape.layers, shape.hidden) == (model.num_parameters(), 2, 16)
    lora = (
        lora.model_copy(update={"modules": ["c_proj"]}) if lora.modules and architecture == "gpt2" else lora
    )
    apply_lora(model, lora)
    assert shape.count_adapter(lora) == model.num_parameters(only_trainable=True)


@given(
    st.sampled_from([{}, {"optimizer": "adamw_8bit"}, {"lora": {}}, {"lora": {}, "quantize": "nf4"}]),
    st.sampled_from(["fp32", "bf16"]),
    st.sampled_from(["cpu", "cuda"]),
    st.integers(64, 32768),
    st.integers(GIB, 40 * GIB),
)
def test_a_plan_fits_whenever_its_smallest_passes_would(train, precision, device, seq_len, capacity):
    workload = Workload(SHAPE, seq_len, seq_len, {"cpu": 2048, "cuda": 8192})
    training = Training(**train, precision=precision)
    plan = MemoryPlan(workload, training, Execution(), device, capacity)
    smallest = Execution(activation_checkpointing=True, micro_rows=1)
    if MemoryPlan(workload, training, smallest, device, int(0.9 * capacity)).fits:
        assert plan.fits
    assert plan.passes.tokens >= 1
    assert plan.passes.tree_tokens >= seq_len  # so that samples with a long prefix can share it
    assert MemoryPlan(workload, training, Execution(), device, 2 * capacity).fits >= plan.fits


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(1, 60), st.integers(1, 40))
def test_cutting_keeps_every_sample_in_order_and_within_the_limits(lengths, max_tokens, max_sample):
    ids = torch.arange(sum(lengths))
    parts = MicroBatch(ids, ids, lengths).cut(max_tokens, max_sample)
    assert torch.equal(torch.cat([part.input_ids for part in parts]), ids)
    assert [length for part in parts for length in part.lengths] == lengths
    for part in parts:
        assert len(part.lengths) == 1 or (sum(part.lengths) <= max_tokens and max(part.lengths) <= max_sample)


@given(st.integers(1, 10_000), st.integers(1, 10_000))
def test_shrinking_comes_to_an_end(tokens, sample):
    class Model(torch.nn.Module):
        supports_gradient_checkpointing = True

        def gradient_checkpointing_enable(self, _):
            self.gradient_checkpointing = True

    passes, model = Passes(tokens), Model()
    for _ in range(20):
        passes.begin(model, max(passes.tokens, sample), is_divisible=passes.tokens > sample)
        if not passes.shrink():
            break
    assert passes.tokens <= sample
    assert passes.checkpoints(sample) or sample == 1
    assert not passes.shrink()
