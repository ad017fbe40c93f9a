"""What `headrace init` finds out about the machine."""

import time
from dataclasses import dataclass
from typing import Self

import torch

from headrace.models.precision import DTYPES, choose_precision, device_memory, pick_device
from headrace.settings.job import Precision

_TIMED_PRODUCTS = 8
_MAX_CPU_GAIN = 2
"""How much faster a CPU trains in bf16 at most. Its products may gain more, but the other work does not."""


@dataclass(frozen=True)
class Machine:
    """The device that a job trains on by default."""

    name: str
    device_type: str
    memory: int
    """In bytes."""
    precision: Precision
    """What `auto` stands for."""
    flops: float
    """The operations a second in a large matrix product."""

    @classmethod
    def measure(cls) -> Self:
        device = pick_device("auto")
        precision = choose_precision("auto", device.type)
        name, flops = "CPU", measure_flops(device, DTYPES[precision])
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
        elif precision != "fp32":
            flops = min(flops, _MAX_CPU_GAIN * measure_flops(device, torch.float32))
        return cls(name, device.type, device_memory(device.type), precision, flops)


def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the operations a second in the fastest of a few large matrix products."""
    size = 4096 if device.type == "cuda" else 768
    matrix, seconds = torch.rand(size, size, device=device).to(dtype), []
    for _ in range(_TIMED_PRODUCTS):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading the result waits for a GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
