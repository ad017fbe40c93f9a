"""`headrace.load`, which opens the batches of a manifest."""

from functools import partial
from pathlib import Path
from typing import Any

from headrace.errors import JobError
from headrace.manifest import Split, read_manifest
from headrace.plans.factory import create_plan
from headrace.plans.loader import Loader
from headrace.plans.plan import PlanOptions
from headrace.plugin import Kind
from headrace.plugin.registry import PluginRef
from headrace.store.paths import StorePath

__all__ = ["Loader", "load"]


def load(
    manifest: str | StorePath,
    *,
    rows_per_step: int = 8,
    rank: int = 0,
    world_size: int = 1,
    seed: int = 0,
    epochs: int | None = None,
    shuffle: bool | None = None,
    split: Split = "train",
    prefetch: int = 2,
    plugins: str | Path | None = None,
    steps: int | None = None,
) -> Loader:
    """Opens the batches of a manifest that `headrace prepare` wrote.

    Args:
        rows_per_step: The rows of a step on all ranks together.
        rank: The data-parallel index, below `world_size`.
        epochs: End once every source has made this many passes. Without it, training batches never end.
        shuffle: False keeps source order. The default is the job's.
        split: "held_out" gives one ordered pass over the held-out samples.
        prefetch: How many batches a thread builds ahead; 0 for no thread.
        plugins: The job's folder, if its kind is a `module:Class` from there.
        steps: Give exactly this many batches. Those after the last epoch are weightless fillers.
    """
    if rows_per_step < 1 or not 0 <= rank < world_size or prefetch < 0 or (epochs is not None and epochs < 1):
        raise ValueError("Needs rows_per_step >= 1, 0 <= rank < world_size, epochs >= 1 and prefetch >= 0.")
    if steps is not None and steps < 0:
        raise ValueError(f"There cannot be {steps} steps.")
    if split not in ("train", "held_out"):
        raise ValueError(f"split is 'train' or 'held_out', not {split!r}.")
    store, contents = read_manifest(manifest)
    if split == "held_out":
        epochs, shuffle, seed = epochs or 1, shuffle or False, seed if shuffle else 0
    elif not contents.groups(split):
        raise JobError(f"{manifest} has no samples to train on.")
    shuffled = contents.shuffle if shuffle is None else shuffle
    order = PlanOptions(split, rows_per_step, seed, shuffled, epochs)
    plan = create_plan(store, contents, order)
    choice: PluginRef[Kind[Any, Any]] = PluginRef("kind", contents.kind, Path(plugins) if plugins else None)
    kind = choice.plugin(contents.recipes[contents.kind], choice.plugin.Options(), store)
    return Loader(plan, partial(kind.collator, contents), rank, world_size, prefetch, steps)
