"""The CUDA branches, as far as they go without a GPU: on fake tensors, which have shapes but no values."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask

from headrace.causal.attention import Packing, packed_attention
from headrace.causal.kernels import Kernel
from headrace.causal.prefix_tree import PrefixTree
from headrace.causal.sample_attention import VARLEN, Bounds, SampleAttention
from headrace.causal.sample_attention import _trial as sample_trial
from headrace.causal.tree_attention import TreeAttention
from headrace.models.fusion import fuse_modules

CPU = torch.device("cpu")
SAMPLES = [np.array([0] * 150 + [branch] * 70) for branch in (1, 2, 3)]


class Trusted(dict):
    """The verdicts of a kernel that is taken to have passed its trial, which needs values."""

    def __contains__(self, _):
        return True

    def __missing__(self, _):
        return True


@pytest.fixture
def calls(monkeypatch):
    """Makes tensors fake, and counts the operators by name.

    They only claim to be on a GPU, since a torch without CUDA can neither index nor differentiate others.
    """
    counts = Counter()

    class Counting(FakeTensorMode):
        def dispatch(self, function, *arguments, **keywords):
            counts[function.__name__.partition(".")[0]] += 1
            return super().dispatch(function, *arguments, **keywords)

    monkeypatch.setattr(VARLEN, "verdicts", Trusted())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with Counting(allow_non_fake_inputs=True):
        yield counts


def heads(tokens, count):
    return torch.empty(1, count, tokens, 64, dtype=torch.bfloat16, device=CPU)


def test_a_llama_trains_with_one_attention_call_for_each_layer(calls):
    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    )
    fuse_modules(model, is_sharded=False)
    tokens = 660
    ids = torch.zeros(1, tokens, dtype=torch.int64)
    with packed_attention(model), torch.autocast("cpu", torch.bfloat16):
        logits = model(ids, position_ids=ids, packing=Packing([220] * 3, CPU), use_cache=False).logits
    logits.sum().backward()
    assert (logits.shape, logits.dtype) == ((1, tokens, 9), torch.bfloat16)
    assert all((p.grad.shape, p.grad.dtype) == (p.shape, torch.float32) for p in model.parameters())
    assert not VARLEN.verdicts, "the kernel has raised"
    assert calls["_varlen_attn"] == calls["_varlen_attn_backward"] == 2


def test_cross_attention_over_all_samples_is_one_call(calls):
    attention = SampleAttention(Bounds([5, 9], CPU), Bounds([3, 4], CPU), is_causal=False)
    assert attention(heads(14, 4), heads(7, 4), heads(7, 4)).shape == (1, 14, 4, 64)
    assert (calls["_varlen_attn"], VARLEN.verdicts) == (1, {})


@settings(max_examples=20)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.integers(1, 300)), min_size=1, max_size=3),
        min_size=1,
        max_size=4,
    )
)
def test_the_mask_by_blocks_is_the_one_that_torch_builds_densely(samples):
    tree = PrefixTree.build([np.repeat(*np.array(runs).T) for runs in samples])
    mask = TreeAttention(tree, CPU).block_mask
    dense = create_block_mask(mask.mask_mod, None, None, *mask.shape[-2:], device="cpu")
    assert torch.equal(mask.to_dense(), dense.to_dense())
    assert torch.equal(mask.full_kv_num_blocks, dense.full_kv_num_blocks)


def test_the_portable_tree_attention_gives_the_gradient_of_the_cpus():
    attention = TreeAttention(PrefixTree.build(SAMPLES), CPU)
    inputs = [torch.randn(1, count, 360, 8, requires_grad=True) for count in (4, 2, 2)]
    results = [
        torch.autograd.grad(each(*inputs).square().sum(), inputs) for each in (attention.by_node, attention)
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("fault", "cause"), [(None, ""), ("wrong", "result is wrong"), ("raises", "no compiler")]
)
def test_a_kernel_is_used_only_if_it_passes_its_trial(fault, cause, caplog):
    portable = sample_trial(CPU)[1]

    def fast(*inputs):
        if fault == "raises":
            raise RuntimeError("no compiler")
        return portable(*inputs) * (1.1 if fault else 1)

    kernel, inputs = Kernel("It", lambda _: (fast, portable)), [torch.zeros(1, 2, 3, 8)] * 3
    chosen = [kernel.run(lambda *_: "fast", lambda *_: "portable", *inputs) for _ in range(2)]
    assert chosen == ["portable" if fault else "fast"] * 2
    assert (caplog.text.count("does not work here"), cause in caplog.text) == (bool(fault), True)
