"""Gives a model's commonest modules a forward pass with the same result, in less time and memory.

- A linear layer adds its weight's gradient in place, and keeps no converted copy of the weight.
- A LoRA layer adds its product before the sum is rounded, which in bf16 would lose a small one.
- An embedding adds to the rows of its tokens, and builds no dense gradient.
- Llama's RMSNorm and gated MLP, and the copies of them in other models, keep only their inputs.

The weights' gradients go straight to `grad`, so `torch.autograd.grad` and gradient hooks do not see them.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, silu
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from headrace.models.products import multiply

_CPU_BLOCK_VALUES = 1 << 21
"""The CPU makes a converted copy for a sum of two precisions. One of this size stays in its cache."""


def fuse_modules(model: nn.Module, *, is_sharded: bool) -> None:
    """Change the forward pass of the modules that allow it. Add any LoRA adapter first."""
    for module in model.modules():
        forward: Callable[..., Tensor] | None = None
        if _has_code_of(module, LlamaRMSNorm):
            forward = _normalize
        elif _has_code_of(module, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            forward = _run_gated_mlp
        elif is_sharded:  # FSDP reduces the gradients that autograd hands it
            continue
        elif type(module) is nn.Linear:
            forward = _project
        elif _is_plain_lora(module) and type(module.base_layer) is nn.Linear:
            forward = _project_with_adapter
        elif _is_plain_lora(module) and hasattr(module.base_layer, "correction_down"):
            forward = _project_quantized
        elif type(module) is nn.Embedding and module.max_norm is None and not module.scale_grad_by_freq:
            forward = _embed
        if forward and "forward" not in vars(module):
            module.forward = partial(forward, weakref.proxy(module))  # a cycle would delay freeing the model


def _has_code_of(module: nn.Module, original: type[nn.Module]) -> bool:
    """Return whether the module's `forward` is a copy of the original's, as `transformers` generates them."""
    ours, theirs = (getattr(each.forward, "__code__", None) for each in (type(module), original))
    parts = "co_code", "co_names", "co_consts"
    return ours is not None and all(getattr(ours, part) == getattr(theirs, part) for part in parts)


def _is_plain_lora(module: Any) -> bool:
    is_lora = type(module).__module__ in ("peft.tuners.lora.layer", "peft.tuners.lora.bnb")
    is_linear = type(module).__name__ in ("Linear", "Linear4bit")
    return is_lora and is_linear and isinstance(module.lora_dropout["default"], nn.Identity)


def _compute_dtype(inputs: Tensor) -> torch.dtype:
    is_mixed = torch.is_autocast_enabled(inputs.device.type)
    return torch.get_autocast_dtype(inputs.device.type) if is_mixed else inputs.dtype


def _project(module: nn.Linear, inputs: Tensor, adapter: tuple[Any, ...] = (None, None, 0.0)) -> Tensor:
    if not (torch.is_grad_enabled() or adapter[0] is not None):
        return multiply(inputs, module.weight, module.bias)
    flat = inputs.reshape(-1, inputs.shape[-1]).to(_compute_dtype(inputs))
    outputs: Tensor = _Projection.apply(flat, module.weight, module.bias, *adapter)  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _project_with_adapter(module: Any, inputs: Tensor) -> Tensor:
    if module.disable_adapters or module.merged:
        return _project(module.base_layer, inputs)
    adapter = module.lora_A["default"].weight, module.lora_B["default"].weight, module.scaling["default"]
    return _project(module.base_layer, inputs, adapter)


def _project_quantized(module: Any, inputs: Tensor) -> Tensor:
    """Apply the adapter and the correction of `correction.py` as one product."""
    if module.disable_adapters:
        return module.base_layer(inputs)  # type: ignore[no-any-return]
    base, dtype = module.base_layer, _compute_dtype(inputs)
    down = torch.cat([module.lora_A["default"].weight, base.correction_down]).to(dtype)
    up = torch.cat([module.lora_B["default"].weight * module.scaling["default"], base.correction_up], 1)
    flat = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    outputs = torch.addmm(base.forward(flat), linear(flat, down), up.to(dtype).T)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


class _Projection(torch.autograd.Function):
    """inputs weight^T + bias + scale (inputs down^T) up^T, in the precision of `inputs`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Any, up: Any, scale: float
    ) -> Tensor:
        dtype = inputs.dtype
        narrow = None if down is None else linear(inputs, down.to(dtype)).mul_(scale)
        if narrow is not None and dtype != torch.float32:
            outputs = linear(narrow, up.to(dtype), None if bias is None else bias.to(dtype))
            outputs.addmm_(inputs, weight.to(dtype).T)
        else:
            outputs = multiply(inputs, weight.to(dtype), None if bias is None else bias.to(dtype))
            if narrow is not None:
                outputs.addmm_(narrow, up.to(dtype).T)
        ctx.save_for_backward(inputs if weight.requires_grad or down is not None else None, narrow)
        ctx.weights, ctx.scale = (weight, down, up), scale
        return outputs

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, narrow), (weight, down, up), dtype = ctx.saved_tensors, ctx.weights, grads.dtype
        input_grads = multiply(grads, weight.to(dtype).T) if ctx.needs_input_grad[0] else None
        if weight.requires_grad:
            _add_product(weight, grads.T, inputs)
        if down is not None:
            narrow_grads = (grads @ up.to(dtype)).mul_(ctx.scale)
            _add_product(up, grads.T, narrow)
            _add_product(down, narrow_grads.T, inputs)
            if input_grads is not None:
                input_grads.addmm_(narrow_grads, down.to(dtype))
        return input_grads, None, grads.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


def _add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the product to the weight's gradient, which may have a higher precision."""
    is_first = weight.grad is None
    grad = weight.grad = torch.empty_like(weight) if weight.grad is None else weight.grad
    if left.dtype == grad.dtype:
        grad.addmm_(left, right, beta=0 if is_first else 1)
        return
    rows = max(_CPU_BLOCK_VALUES // grad.shape[1], 1) if grad.is_cpu else len(grad)
    for block, left_block in zip(grad.split(rows), left.split(rows), strict=True):
        (block.copy_ if is_first else block.add_)(left_block @ right)


def _embed(module: nn.Embedding, ids: Tensor) -> Tensor:
    if ids.is_cuda or not module.weight.requires_grad:  # a GPU's `index_add_` sums in no fixed order
        return embedding(ids, module.weight, module.padding_idx)
    outputs: Tensor = _Lookup.apply(ids, module.weight, module.padding_idx)  # type: ignore[no-untyped-call]
    return outputs


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding_id = ids.flatten(), weight, padding_id
        return embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[None, ...]:
        ids, weight, grads = ctx.ids, ctx.weight, grads.reshape(len(ctx.ids), -1)
        if ctx.padding_id is not None:
            grads = grads * (ids != ctx.padding_id)[:, None]
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad.index_add_(0, ids, grads)
        return None, None, None


def _normalize(module: Any, inputs: Tensor) -> Tensor:
    weight, epsilon = module.weight, module.variance_epsilon
    if inputs.is_cuda:  # only there does torch have one kernel for it
        normed = torch.rms_norm(inputs, inputs.shape[-1:], weight.to(inputs.dtype), epsilon)
        return normed.to(_compute_dtype(inputs))
    outputs: Tensor = _RmsNorm.apply(inputs, weight, epsilon, _compute_dtype(inputs))  # type: ignore[no-untyped-call]
    return outputs


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        wide = inputs.float()
        scales: Tensor = wide.norm(dim=-1, keepdim=True).square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, scales)
        return (wide * scales).mul_(weight.float()).to(dtype)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scales = ctx.saved_tensors
        grads, normed, weight = grads.float(), inputs.float() * scales, weight.float()
        products = grads * normed
        weight_grads = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        means = (products @ weight)[..., None].div_(-len(weight))
        return normed.mul_(means).addcmul_(grads, weight).mul_(scales), weight_grads, None, None


def _run_gated_mlp(module: Any, inputs: Tensor) -> Tensor:
    gated = _SwiGlu.apply(module.gate_proj(inputs), module.up_proj(inputs))  # type: ignore[no-untyped-call]
    outputs: Tensor = module.down_proj(gated)
    return outputs


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(gates, values)
        return silu(gates).mul_(values)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, Tensor]:
        gates, values = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grads, gates).mul_(values), silu(gates).mul_(grads)
