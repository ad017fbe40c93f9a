"""Matrix products by the faster of the two libraries that torch has for the CPU.

This is the only module that uses torch's private oneDNN operator. tests/models/test_fusion.py fails if that
changes.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

_MIN_MULTIPLICATIONS = 1 << 24
"""oneDNN compiles a kernel for each new shape, which a smaller product does not repay."""
_MIN_COUNTED_ROWS = 64
"""With fewer rows, the time goes into reading the weight, at which MKL is slower still."""


def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what `linear` does. It is not for autograd to follow."""
    rows = max(inputs.shape[:-1].numel(), _MIN_COUNTED_ROWS)
    is_large = inputs.is_cpu and rows * weight.numel() >= _MIN_MULTIPLICATIONS
    is_fp32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_large and is_fp32 and prefers_onednn():
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs
    return linear(inputs, weight, bias)


@cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512, on which MKL is about a fifth slower in fp32."""
    capabilities = torch.cpu.get_capabilities()
    is_amd = "AMD" in capabilities.get("cpu_name", "")
    return is_amd and bool(capabilities.get("avx512_f")) and hasattr(torch.ops.mkldnn, "_linear_pointwise")
