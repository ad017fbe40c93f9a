"""FSDP, under which each rank holds a shard of the weights, their gradients and the optimizer state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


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


def apply_fsdp(layout: FsdpLayout, device: torch.device) -> None:
    """Shard a model in place over all ranks, with one FSDP unit for each layer and one for the root."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    ignored = {parameter for module in layout.unsharded for parameter in module.parameters()}
    # The root stays gathered until its backward pass, since a loss may call the LM head outside it.
    for module in (*_layers(layout.stack or layout.root, layout.unsharded), layout.root):
        is_layer = module is not layout.root
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=is_layer, ignored_params=ignored)
        sharded.set_gradient_divide_factor(1.0)  # losses are already divided by the whole step's count
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True, recurse=False)  # only some ranks may have an image


@contextmanager
def unshard(module: torch.nn.Module) -> Iterator[None]:
    """Gather all weights for the block, in which any rank may run the model alone, without gradients.

    This is a collective: every rank must enter it.
    """
    # Look at the type, since the wrappers of `peft` forward attribute lookups to their model.
    units: list[Any] = [submodule for submodule in module.modules() if hasattr(type(submodule), "unshard")]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    yield
    for number, unit in enumerate(units):
        unit.set_reshard_after_forward(number > 0, recurse=False)
        unit.reshard()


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


def _layers(module: torch.nn.Module, excluded: Sequence[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    """Yield the members of the outermost `ModuleList`s below `module`."""
    for child in (child for child in module.children() if child not in excluded):
        yield from child if isinstance(child, torch.nn.ModuleList) else _layers(child, excluded)
