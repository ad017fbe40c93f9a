"""Keeps weights in one place and precision, and converts them only while a module runs.

This lets a model run in a precision or on a device in which it would not fit as a whole. It is the only
module that uses the private `Module._parameters`.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from headrace.parallel.fsdp import Move, list_layers

_MIN_SPILLED_BYTES = 1 << 20


def convert_on_use(module: nn.Module, convert: Callable[[Tensor], Tensor], *, recurse: bool) -> ExitStack:
    """Replace the module's weights by `convert` of them during each of its calls, until the result is closed.

    Gradients flow through `convert`. Quantized weights are left as they are.
    """
    originals: list[tuple[dict[str, Any], str, Tensor]] = []

    def swap(called: nn.Module, _: object) -> None:
        for owner in called.modules() if recurse else [called]:
            parameters: dict[str, Any] = owner._parameters
            for name, weight in parameters.items():
                if weight is not None and weight.is_floating_point():
                    originals.append((parameters, name, weight))
                    converted = convert(weight)
                    # `peft` can adapt only a parameter, which no gradient would flow through.
                    is_plain = torch.is_grad_enabled() or converted is weight
                    parameters[name] = converted if is_plain else nn.Parameter(converted, requires_grad=False)

    def restore(*_: object) -> None:
        while originals:
            parameters, name, weight = originals.pop()
            parameters[name] = weight

    hooks = ExitStack()
    hooks.enter_context(module.register_forward_pre_hook(swap))
    hooks.enter_context(module.register_forward_hook(restore, prepend=True, always_call=True))
    return hooks


def place_all_but_layers(
    model: nn.Module, device: torch.device, dtype: torch.dtype, move: Move = Tensor.to
) -> None:
    """Move the buffers to `device`, and also the weights outside the layers, which become `dtype`."""
    in_layers = {weight for layer in list_layers(model) for weight in layer.parameters()}
    for weight in set(model.parameters()) - in_layers:
        weight.data = move(weight.data, device, dtype)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def stream_layers(
    model: nn.Module, device: torch.device, dtype: torch.dtype, move: Move = Tensor.to
) -> ExitStack:
    """Copy each layer to `device` as `dtype` only while it runs, until the result is closed.

    A layer that is on a GPU stays on that one.
    """

    def convert(weight: Tensor) -> Tensor:
        return move(weight, device if weight.is_cpu else weight.device, dtype)

    hooks = ExitStack()
    for layer in list_layers(model):
        hooks.enter_context(convert_on_use(layer, convert, recurse=True))
    return hooks


@contextmanager
def computing_in_fp32(model: Any) -> Iterator[None]:
    """Run the model in fp32 and without gradients, whatever its weights are held in.

    Two ways to compute the same thing then agree to about six digits, where in bf16 they may differ by 8%.
    """
    device = model.device
    in_layers = {module for layer in list_layers(model) for module in layer.modules()}
    with stream_layers(model, device, torch.float32) as hooks:
        for module in set(model.modules()) - in_layers:
            if isinstance(module, nn.Embedding):  # its output is far smaller than its weights
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: output.float()))
            elif next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(convert_on_use(module, Tensor.float, recurse=False))
                hooks.enter_context(module.register_forward_pre_hook(_widen_inputs))
        if (products := torch.backends.cuda.matmul).fp32_precision == "tf32":
            hooks.callback(setattr, products, "fp32_precision", "tf32")
            products.fp32_precision = "ieee"
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield


def _widen_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A model may convert a module's input to the precision that its weights have between calls."""
    return tuple(
        each.float() if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs
    )


def autocast_experts(model: nn.Module) -> None:
    """Make the experts of a mixture follow `autocast`, which does not cover their grouped matrix product."""

    def convert(weight: Tensor) -> Tensor:
        is_mixed = torch.is_autocast_enabled(weight.device.type)
        return weight.to(torch.get_autocast_dtype(weight.device.type)) if is_mixed else weight

    for module in filter(is_experts, model.modules()):
        convert_on_use(module, convert, recurse=False)


def is_experts(module: nn.Module) -> bool:
    """Return whether the module holds all experts of a layer, stacked along the first dimension."""
    return hasattr(module, "num_experts") and any(p.ndim == 3 for p in module.parameters(recurse=False))


def spill(tensor: Tensor, folder: Path) -> Tensor:
    """Return a copy on the CPU that is backed by a nameless file in `folder`, and so needs no memory."""
    tensor = tensor.detach().cpu().contiguous()
    if tensor.nbytes < _MIN_SPILLED_BYTES:
        return tensor
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(tensor.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
