"""A cross-entropy whose backward pass allocates nothing, since logits are the largest tensor of a pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _CrossEntropy(torch.autograd.Function):
    """The gradient is the softmax less the one-hot label, which is computed in the place of the logprobs."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, in_place: bool) -> Tensor:
        logprobs = torch.log_softmax(logits, 1, torch.float32, out=logits.detach() if in_place else None)
        ctx.save_for_backward(logprobs, labels)
        return -logprobs.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor, None, None]:
        logprobs, labels = ctx.saved_tensors
        grads = logprobs.exp_().mul_(grad_losses[:, None])
        return grads.scatter_add_(1, labels[:, None], -grad_losses[:, None]), None, None


def cross_entropy(logits: Tensor, labels: Tensor, *, in_place: bool = False) -> Tensor:
    """Return the fp32 loss of each row of `[targets, vocabulary]`. It can be differentiated only once.

    With `in_place`, the logits must be in fp32, and are overwritten.
    """
    apply: Callable[..., Tensor] = _CrossEntropy.apply
    return apply(logits, labels, in_place)
