"""The data-parallel ranks of a training run, and the collectives between them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from headrace.parallel.fsdp import is_sharded

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """A process's position among the ranks that share each step. Plugins get it as `Setup.ranks`.

    `rank`, `size` and `lacking` are stable. All methods but `current` are collectives, which every rank must
    call in the same order. With one rank they communicate nothing, and need no process group.
    """

    rank: int = 0
    """This process's global rank, from 0."""
    size: int = 1
    """The world size."""

    @classmethod
    def current(cls) -> "Ranks":
        """Return the ranks of the default process group, or a single rank if there is none."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone scores, talks to a queue and writes to the store."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def gather_objects(self, value: T) -> list[T]:
        """Return every rank's `value` on every rank, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def lacking(self, count: int) -> int:
        """Return how many dummy passes this rank must add to its `count` to match the busiest rank.

        FSDP synchronises in every pass, so unequal counts would hang.
        """
        max_count = torch.tensor(count)
        if self.size > 1:
            dist.all_reduce(max_count, dist.ReduceOp.MAX)
        return int(max_count) - count

    def sum_values(self, local: Mapping[str, float]) -> dict[str, float]:
        """Sum each named value over all ranks. A rank that lacks a name adds 0."""
        if self.size == 1:
            return dict(local)
        gathered = self.gather_objects(dict(local))
        names = sorted({name for values in gathered for name in values})
        return {name: sum(values.get(name, 0.0) for values in gathered) for name in names}

    def gather(self, local: torch.Tensor, offset: int, total: int) -> torch.Tensor:
        """Concatenate the rows of all ranks into `[total, ...]`, with this rank's at `offset`.

        Only this rank's rows carry a gradient.
        """
        if self.size == 1:
            return local
        rows = local.new_zeros(total, *local.shape[1:])
        rows[offset : offset + len(local)] = local.detach()
        dist.all_reduce(rows)
        return torch.cat([rows[:offset], local, rows[offset + len(local) :]])

    def sum_gradients(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """All-reduce the gradients, once after all passes of a step. FSDP has already summed sharded ones."""
        parameters = [p for p in parameters if not is_sharded(p)] if self.size > 1 else []
        if not parameters:
            return
        has_grad = torch.tensor([p.grad is not None for p in parameters]).int()
        dist.all_reduce(has_grad)
        handles = []
        for parameter, ranks_with_grad in zip(parameters, has_grad.tolist(), strict=True):
            if ranks_with_grad:  # AdamW leaves a parameter without a gradient alone, as it would on one rank
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                handles.append(dist.all_reduce(parameter.grad, async_op=True))
        for handle in filter(None, handles):
            handle.wait()
