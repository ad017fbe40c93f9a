"""Uses a GPU's attention kernel only after it has given the result of the portable code."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from headrace.models.passes import is_out_of_memory

log = logging.getLogger(__name__)

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys and values, each `[1, heads, tokens, head_dim]`."""

TRIAL_TOKENS = 384
"""Enough for the kernel that real sizes use. FlexAttention compiles another one for fewer than 128."""
_TOLERANCE = 0.03
"""In relative norm. One attention call in bf16 is off by about 0.005."""


class Kernel:
    """A kernel that may fail to compile, or not support some GPU, precision or size of heads.

    `trial` returns the kernel and the portable code for `TRIAL_TOKENS` tokens, given a device and a variant.
    """

    def __init__(self, name: str, trial: Callable[..., tuple[Attend, Attend]]) -> None:
        self._name = name
        self._trial = trial
        self.verdicts: dict[Hashable, bool] = {}
        """Whether it works, for each kind of input so far."""

    def run(
        self, fast: Attend, portable: Attend, q: Tensor, k: Tensor, v: Tensor, *variant: Hashable
    ) -> Tensor:
        """Return the result of `fast` if the kernel works for such inputs, and else that of `portable`.

        `variant` is whatever else decides which code the kernel runs.
        """
        key = q.device, q.dtype, q.shape[1], k.shape[1], q.shape[3], v.shape[3], variant
        try:
            if key not in self.verdicts:
                self._check((q, k, v), variant)
                self.verdicts[key] = True
            if self.verdicts[key]:
                return fast(q, k, v)
        except Exception as error:  # compiling can fail in many ways
            if is_out_of_memory(error) or type(error).__module__ == "torch.utils.checkpoint":
                raise  # activation checkpointing ends a recomputation by an exception
            self.verdicts[key] = False
            cause = str(error).strip().partition("\n")[0][:200]
            log.warning("%s does not work here, so attention is slower: %s", self._name, cause)
        return portable(q, k, v)

    def _check(self, likes: Sequence[Tensor], variant: Sequence[Hashable]) -> None:
        """Raise unless the kernel gives the portable code's output and gradients, on random inputs."""
        generator, device = torch.Generator().manual_seed(0), likes[0].device
        shapes = [(1, like.shape[1], TRIAL_TOKENS, like.shape[3]) for like in likes]
        inputs = [torch.randn(shape, generator=generator).to(device, likes[0].dtype) for shape in shapes]

        def differentiate(attend: Attend, dtype: torch.dtype) -> list[Tensor]:
            leaves = [each.to(dtype).detach().requires_grad_() for each in inputs]
            output = attend(*leaves).float()
            return [output, *torch.autograd.grad(output.square().sum(), leaves)]

        fast, portable = self._trial(device, *variant)
        # The hooks keep an enclosing activation checkpoint from counting these tensors among its own.
        with (
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            results = differentiate(fast, likes[0].dtype), differentiate(portable, torch.float32)
        if not all(is_close(*pair, _TOLERANCE) for pair in zip(*results, strict=True)):
            raise ValueError("its result is wrong")


def is_close(actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    """Return whether two results differ by at most this relative norm. The default is for fp32."""
    return bool((actual.float() - expected).norm() <= tolerance * expected.norm())
