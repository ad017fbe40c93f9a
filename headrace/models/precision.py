"""Chooses the device, and the precision to compute in."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from headrace.errors import JobError


def pick_device(name: str) -> torch.device:
    """Return this process's device for a `train.device` of `auto`, `cpu` or `cuda`.

    Raise `JobError` if `cuda` is asked for and unavailable, or if the machine has CUDA devices but none left
    for this local rank.
    """
    if name == "cuda" and not torch.cuda.is_available():
        raise JobError("train.device: torch sees no CUDA device here.")
    if name != "cpu" and 0 < torch.cuda.device_count() <= int(os.environ.get("LOCAL_RANK", 0)):
        raise JobError(f"train.devices: this machine has only {torch.cuda.device_count()} CUDA devices.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def count_devices(device: torch.device) -> int:
    """Return how many ranks this machine has room for: its GPUs, or else its cores."""
    return torch.cuda.device_count() if device.type == "cuda" else os.cpu_count() or 1


def uses_bf16(device: torch.device) -> bool:
    """Return whether computation on `device` runs in bf16, which needs a GPU that supports it natively."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that computes in bf16 mixed precision, or has no effect if `device` does not use bf16.

    Trainable weights stay in fp32, since bf16 would round small updates away.
    """
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device))
