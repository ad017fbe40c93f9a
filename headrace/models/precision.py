"""Chooses the device, and the precision to compute in."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from headrace.errors import JobError


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise JobError("train.device: torch sees no CUDA device here.")
    if name != "cpu" and 0 < torch.cuda.device_count() <= int(os.environ.get("LOCAL_RANK", 0)):
        raise JobError(f"train.devices: this machine has only {torch.cuda.device_count()} CUDA devices.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def uses_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Trained weights stay in fp32, since bf16 would round small updates away."""
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device))
