"""The private parts of torch and `transformers` that packed attention relies on, against public ones."""

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention

from headrace.causal.attention import CannotPackError, Packing, packed_attention
from headrace.causal.tree_attention import _flash_backward, _flash_forward

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SCALE = 0.3


def attention_inputs():
    """Five queries, and three keys and values with half as many heads."""
    torch.manual_seed(0)
    return [torch.randn(1, *shape, 8, requires_grad=True) for shape in ((4, 5), (2, 3), (2, 3))]


def attend(q, k, v):
    """The output and log-sum-exps under a causal mask that is aligned at the top left."""
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    scores = (q @ k.repeat_interleave(2, 1).mT * SCALE).masked_fill(~mask, -torch.inf)
    return scaled_dot_product_attention(q, k, v, mask, scale=SCALE, enable_gqa=True), scores.logsumexp(-1)


def test_the_cpu_kernel_returns_the_output_and_the_log_sum_exps():
    q, k, v = attention_inputs()
    torch.testing.assert_close(_flash_forward(q, k, v, 0.0, True, scale=SCALE), attend(q, k, v))


def test_the_cpu_kernels_backward_uses_the_output_and_log_sum_exps_that_it_is_given():
    """Given those of a softmax over all keys, it returns the true gradient of the first two keys."""
    q, k, v = attention_inputs()
    output, lse = attend(q, k, v)
    grad_output = torch.randn_like(output)
    grad_q, grad_k, grad_v = torch.autograd.grad(output, (q, k, v), grad_output)

    def backward(keys):
        inputs = grad_output, q, k[:, :, :keys], v[:, :, :keys], output, lse
        return _flash_backward(*inputs, 0.0, True, scale=SCALE)

    torch.testing.assert_close(backward(3), (grad_q, grad_k, grad_v))
    torch.testing.assert_close(backward(2)[1:], (grad_k[:, :, :2], grad_v[:, :, :2]))


@torch.no_grad()
def test_the_text_layers_use_packed_attention_only_inside_the_block_and_a_vision_tower_never():
    config = transformers.LlavaConfig(
        text_config=SIZES | {"vocab_size": 10},
        vision_config=SIZES | {"image_size": 8, "patch_size": 4},
        image_token_index=9,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    ids = torch.tensor([[1, 2, 3, 4, 5]])
    expected = torch.cat([model(input_ids=sample).logits for sample in ids.split([2, 3], 1)], 1)
    before = model(input_ids=ids).logits

    with packed_attention(model):
        positions = torch.tensor([[0, 1, 0, 1, 2]])
        packed = model(input_ids=ids, position_ids=positions, packing=Packing([2, 3], ids.device)).logits
        with pytest.raises(CannotPackError):  # only packed attention needs `packing`
            model(input_ids=ids)
        model.model.vision_tower(torch.zeros(1, 3, 8, 8))

    torch.testing.assert_close(packed, expected)
    assert torch.equal(model(input_ids=ids).logits, before)
