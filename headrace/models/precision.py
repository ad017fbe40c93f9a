"""Chooses the device, and the precision to compute in."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from headrace.errors import JobError
from headrace.parallel.machine import available_cores, total_memory
from headrace.parallel.spinning import stop_spinning_when_contended
from headrace.settings.job import Precision, PrecisionSetting

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: precision for precision, dtype in DTYPES.items()}

_BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's
_AMPERE = (8, 0)


def find_device_type(name: str) -> str:
    """Return `cpu` or `cuda` for a `train.device`. Unlike `pick_device`, this takes no memory of a GPU."""
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def pick_device(name: str) -> torch.device:
    """Return this process's device for a `train.device` of `auto`, `cpu` or `cuda`.

    Raise `JobError` if `cuda` is asked for and unavailable, or if the machine has CUDA devices but none left
    for this local rank.
    """
    if torch.get_num_threads() > available_cores():  # torch does not know of a container's limit
        torch.set_num_threads(available_cores())
    if find_device_type(name) == "cpu":
        stop_spinning_when_contended()
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise JobError("train.device: torch sees no CUDA device here.")
    if torch.cuda.device_count() <= int(os.environ.get("LOCAL_RANK", 0)):
        raise JobError(f"train.devices: this machine has only {torch.cuda.device_count()} CUDA devices.")
    return torch.device("cuda", torch.cuda.current_device())


def count_devices(device_type: str) -> int:
    """Return how many ranks this machine has room for: its GPUs, or else its cores."""
    return torch.cuda.device_count() if device_type == "cuda" else os.cpu_count() or 1


def device_memory(device_type: str) -> int:
    """Return the bytes of memory of the smallest GPU, or of this machine."""
    if device_type == "cpu":
        return total_memory()
    return int(min(torch.cuda.get_device_properties(n).total_memory for n in range(count_devices("cuda"))))


def has_fast_bf16(device_type: str) -> bool:
    """Return whether the hardware multiplies in bf16 by itself. An emulation is slower than fp32.

    A GPU that is only planned for, and is not in this machine, is taken to be a recent one.
    """
    if device_type == "cuda":
        return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= _AMPERE
    return any(map(torch.cpu.get_capabilities().get, _BF16_INSTRUCTIONS))


def choose_precision(setting: PrecisionSetting | None, device_type: str) -> Precision:
    """Return the precision that a `train.precision` stands for on this machine."""
    if setting is None:
        return "bf16" if device_type == "cuda" and has_fast_bf16(device_type) else "fp32"
    if setting != "auto":
        return setting
    return "bf16" if has_fast_bf16(device_type) else "fp16" if device_type == "cuda" else "fp32"


def autocast(
    device: torch.device, dtype: torch.dtype, *, keeps_copies: bool = False
) -> AbstractContextManager[Any]:
    """Return a context that computes in `dtype`, as mixed precision unless that is fp32.

    Trainable weights stay in fp32, since half precision would round small updates away. With
    `keeps_copies`, they are converted once for the whole block, which pays if it has many passes.
    """
    is_mixed = dtype != torch.float32
    return torch.autocast(
        device.type, dtype if is_mixed else None, enabled=is_mixed, cache_enabled=keeps_copies
    )
