"""Frees the memory of models that are no longer in use."""

import gc
from weakref import WeakSet

import torch

from headrace.parallel.allocator import return_freed_memory

_MIN_WEIGHTS = 1 << 24
"""A smaller model is not worth the time of a garbage collection."""

_large_models: WeakSet[torch.nn.Module] = WeakSet()


def track_model(model: torch.nn.Module) -> None:
    """Have `release_memory` look for this model, which reference cycles may keep alive."""
    if sum(weight.numel() for weight in model.parameters()) >= _MIN_WEIGHTS:
        _large_models.add(model)


def release_memory() -> None:
    """Free the models that are not in use, and hand their memory back to the GPU or the system."""
    if _large_models or torch.cuda.is_initialized():
        gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return_freed_memory()
