"""FSDP, under which each rank holds a shard of the weights, their gradients and the optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

Move = Callable[[torch.Tensor, torch.device, torch.dtype], torch.Tensor]
"""Returns a weight on a device and in a precision, as `Tensor.to` does."""

_DONE = -1


@dataclass(frozen=True)
class FsdpLayout:
    """Tells `apply_fsdp` how a model may be sharded."""

    root: torch.nn.Module
    """The module whose `forward` every pass goes through."""
    stack: torch.nn.Module | None = None
    """The module that holds the layers which every pass runs. They are gathered one at a time. The default is
    the root."""
    unsharded: Sequence[torch.nn.Module] = ()
    """Frozen modules that stay unsharded, because they are also called outside the root."""
    dtype: torch.dtype | None = None
    """The precision in which weights are gathered, and frozen ones held. None stands for a plugin's model,
    whose weights keep their precision, and are all gathered for an evaluation."""

    @property
    def layers(self) -> list[torch.nn.Module]:
        return list(list_layers(self.stack or self.root, self.unsharded))


def apply_fsdp(layout: FsdpLayout, device: torch.device, move: Move = torch.Tensor.to) -> None:
    """Shard a model in place over all ranks, with one FSDP unit for each layer and one for the root.

    The layers may still be mapped from their files. Only one at a time is converted and moved as a whole.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    ignored = {parameter for module in layout.unsharded for parameter in module.parameters()}
    policy = MixedPrecisionPolicy(layout.dtype, layout.dtype and torch.float32, cast_forward_inputs=False)
    for module in (*layout.layers, layout.root):
        for weight in module.parameters():
            if layout.dtype and not (is_sharded(weight) or weight in ignored):
                weight.data = move(
                    weight.data, device, torch.float32 if weight.requires_grad else layout.dtype
                )
        # The root stays gathered until its backward pass, since a loss may call the LM head outside it.
        is_layer = module is not layout.root
        sharded = fully_shard(
            module, mesh=mesh, reshard_after_forward=is_layer, mp_policy=policy, ignored_params=ignored
        )
        sharded.set_gradient_divide_factor(1.0)  # losses are already divided by the whole step's count
        sharded.set_force_sum_reduction_for_comms(True)
        if allows_unused_weights():  # only some ranks may have an image
            sharded.set_reduce_scatter_unused_params(True, recurse=False)


def allows_unused_weights() -> bool:
    """Return whether ranks may differ in the weights that a pass uses, which older torch does not allow."""
    from torch.distributed.fsdp import FSDPModule

    return hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def run_on_main(layout: FsdpLayout, function: Callable[[], T]) -> T | None:
    """Call `function` on rank 0 alone, which may run the sharded model without gradients.

    This is a collective. Before each layer runs, rank 0 tells the others, which then help to gather it. So no
    device holds more than the root's own weights and one layer.
    """
    root: Any = layout.root
    layers: list[Any] = layout.layers
    gathered = [root] if layout.dtype else [root, *layers]
    for unit in gathered:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    result = None
    if dist.get_rank() == 0:
        with ExitStack() as hooks:
            for number, layer in enumerate(layers if layout.dtype else ()):
                hooks.enter_context(layer.register_forward_pre_hook(partial(_ask_for, number), prepend=True))
            result = function()
        _announce(_DONE)
        for layer in layers:
            layer.reshard()
    else:
        while (number := _receive()) != _DONE:
            layers[number].unshard()
            layers[number].reshard()
    for unit in gathered:
        unit.set_reshard_after_forward(unit is not root, recurse=False)
        unit.reshard()
    return result


def _ask_for(number: int, layer: Any, _: object) -> None:
    layer.reshard()  # after an exception, as in a probe, it is still gathered here but not on the others
    _announce(number)


def _announce(number: int) -> None:
    dist.broadcast(torch.tensor(number), 0)


def _receive() -> int:
    number = torch.tensor(0)
    dist.broadcast(number, 0)
    return int(number)


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def full_tensor(tensor: Any) -> torch.Tensor:
    """Gather a sharded tensor into a full one. This is a collective: every rank must call it."""
    full: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def local_shard(value: torch.Tensor, like: Any) -> torch.Tensor:
    """Return this rank's copy of the full tensor `value`, sharded as `like` is and on its device."""
    if not (is_sharded(like) and value.ndim):
        return value.to(like.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None).clone()


def list_layers(
    module: torch.nn.Module, excluded: Sequence[torch.nn.Module] = ()
) -> Iterator[torch.nn.Module]:
    """Yield the members of the outermost `ModuleList`s below `module`."""
    for child in (child for child in module.children() if child not in excluded):
        yield from child if isinstance(child, torch.nn.ModuleList) else list_layers(child, excluded)
