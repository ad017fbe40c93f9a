"""What `headrace init` finds out about the model's size and the machine, without loading any weights."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from transformers import AutoConfig, AutoModel

from headrace.models import Model
from headrace.models.precision import autocast, pick_device, uses_bf16

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_TIMED_PRODUCTS = 8


@dataclass(frozen=True)
class ModelSize:
    """A model's numbers of parameters."""

    total: int
    vocabulary: int
    """Those of the input embeddings. A lookup costs nothing, and the output layer costs as much as this."""

    @classmethod
    def count(cls, model: Model) -> Self | None:
        """Count from the configuration. Return None if `transformers` cannot build the model from that."""
        try:
            with torch.device("meta"):
                module = AutoModel.from_config(
                    AutoConfig.from_pretrained(model.folder, trust_remote_code=False), trust_remote_code=False
                )
            return cls(module.num_parameters(), module.get_input_embeddings().weight.numel())
        except (ValueError, OSError, KeyError, AttributeError, ImportError, NotImplementedError):
            return None


@dataclass(frozen=True)
class Machine:
    """The device that a job trains on by default."""

    name: str
    memory: int
    """In bytes."""
    frozen_weight_bytes: int
    """The size of one weight that is not trained."""
    flops: float
    """The operations a second in a large matrix product."""

    @classmethod
    def measure(cls) -> Self:
        device = pick_device("auto")
        if device.type == "cuda":
            name, memory = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)[1]
        else:
            name, memory = "CPU", psutil.virtual_memory().total
            with suppress(OSError, ValueError):  # outside a container, it is missing or says "max"
                memory = min(memory, int(_CGROUP_LIMIT.read_text()))
        return cls(name, memory, 2 if uses_bf16(device) else 4, _measure_flops(device))


def _measure_flops(device: torch.device) -> float:
    size = 4096 if device.type == "cuda" else 768
    matrix, seconds = torch.rand(size, size, device=device), []
    with autocast(device):
        for _ in range(_TIMED_PRODUCTS):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()  # reading the result waits for a GPU
            seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
