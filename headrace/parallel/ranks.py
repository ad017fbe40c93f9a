"""The processes that share a step. Without a process group there is one, and sums are what they were."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from headrace.parallel.fsdp import is_sharded

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`. All ranks wait for it."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def lacking(self, count: int) -> int:
        """The fillers that this rank needs to run as many passes as any other. FSDP's ranks meet in each."""
        most = torch.tensor(count)
        if self.size > 1:
            dist.all_reduce(most, dist.ReduceOp.MAX)
        return int(most) - count

    def sum_values(self, local: Mapping[str, float]) -> dict[str, float]:
        if self.size == 1:
            return dict(local)
        gathered: list[dict[str, float]] = [{} for _ in range(self.size)]
        dist.all_gather_object(gathered, dict(local))
        names = sorted({name for each in gathered for name in each})
        return {name: sum(each.get(name, 0.0) for each in gathered) for name in names}

    def gather(self, local: torch.Tensor, offset: int, total: int) -> torch.Tensor:
        """All ranks' rows, of which this rank's start at `offset`. Only those carry a gradient."""
        if self.size == 1:
            return local
        whole = local.new_zeros(total, *local.shape[1:])
        whole[offset : offset + len(local)] = local.detach()
        dist.all_reduce(whole)
        return torch.cat([whole[:offset], local, whole[offset + len(local) :]])

    def sum_gradients(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Once a step, after all its passes. FSDP has summed those of its parameters already."""
        parameters = [p for p in parameters if not is_sharded(p)] if self.size > 1 else []
        if not parameters:
            return
        used = torch.tensor([p.grad is not None for p in parameters]).int()
        dist.all_reduce(used)
        pending = []
        for parameter, users in zip(parameters, used.tolist(), strict=True):
            if users:  # AdamW leaves a parameter without a gradient alone, as it would on one rank
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                pending.append(dist.all_reduce(parameter.grad, async_op=True))
        for each in filter(None, pending):
            each.wait()
