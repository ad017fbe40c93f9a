"""FSDP: each rank holds a slice of the weights, their gradients and the optimiser's state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class FsdpLayout:
    root: torch.nn.Module
    """Every pass goes through its `forward`."""
    stack: torch.nn.Module | None = None
    """Holds the layers that every pass runs, which are gathered one at a time. The default is the root."""
    whole: Sequence[torch.nn.Module] = ()
    """Frozen modules that are also called on their own."""


def apply_fsdp(layout: FsdpLayout, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    ignored = {parameter for module in layout.whole for parameter in module.parameters()}
    # The root stays gathered until its backward pass, since a loss may call its head apart from it.
    for module in (*_layers(layout.stack or layout.root, layout.whole), layout.root):
        inner = module is not layout.root
        sharded = fully_shard(module, mesh=mesh, reshard_after_forward=inner, ignored_params=ignored)
        sharded.set_gradient_divide_factor(1.0)  # the losses are shares of the whole step already
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True, recurse=False)  # only some ranks may have an image


@contextmanager
def unshard(module: torch.nn.Module) -> Iterator[None]:
    """All ranks enter it. Within, any of them may run the model alone, without a gradient."""
    # By type, since the wrappers of `peft` pass on the attributes of their model.
    units: list[Any] = [each for each in module.modules() if hasattr(type(each), "unshard")]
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
    """All ranks call it."""
    full: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def local_shard(value: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's copy of `value`, sliced as `like` is."""
    if not (is_sharded(like) and value.ndim):
        return value.to(like.device, copy=True)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None).clone()


def _layers(module: torch.nn.Module, left_out: Sequence[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    for child in (child for child in module.children() if child not in left_out):
        yield from child if isinstance(child, torch.nn.ModuleList) else _layers(child, left_out)
