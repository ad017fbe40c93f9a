"""`headrace.load`, which opens the batches of a manifest for a training loop."""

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
    """Return a `Loader` of the batches of a manifest that `headrace prepare` wrote.

        for batch in headrace.load(manifest, rows_per_step=8, epochs=1):
            ...

    The samples of each step depend only on the manifest and on `split`, `rows_per_step`, `seed` and
    `shuffle`. The ranks divide a step's rows among them, and are padded to the same size with *fillers*:
    empty rows that add nothing to the loss. docs/reference/training.md lists the keys of each kind's batches.

    The store is only read, except that a corrupt object is deleted. This function and all of its arguments
    are stable.

    Args:
        manifest: The manifest's path or URL. It must still be in its store, which holds the data.
        rows_per_step: The global batch size: the rows of one step, on all ranks together. A retrieval
            source may set a batch size of its own.
        rank: This process's data-parallel rank, from 0.
        world_size: The number of data-parallel ranks. Pass the same other arguments on all of them.
        seed: The seed for shuffling, and for what a kind draws when it builds a batch.
        epochs: End once every source has made this many passes. With weights, some sources make more. By
            default, training batches never end and held-out batches make one pass.
        shuffle: False keeps source order. The default is the job's `shuffle`, or False for held-out data.
        split: "train" or "held_out". Held-out data ignores the sources' weights, and also ignores `seed`
            unless it is shuffled.
        prefetch: How many batches a thread builds ahead. 0 builds each batch when it is asked for.
        plugins: The job's folder, if the job's kind is a `module:Class` from a file there.
        steps: Give exactly this many batches. Any that come after the last epoch hold only fillers.

    Raises:
        ValueError: An argument is out of range.
        JobError: The manifest cannot be read or has no samples to train on, or its kind cannot be found.
    """
    _check_at_least("rows_per_step", rows_per_step, 1)
    _check_at_least("world_size", world_size, 1)
    if not 0 <= rank < world_size:
        raise ValueError(
            f"rank must be from 0 to {world_size - 1} when world_size is {world_size}, but is {rank}."
        )
    if epochs is not None:
        _check_at_least("epochs", epochs, 1)
    _check_at_least("prefetch", prefetch, 0)
    if steps is not None:
        _check_at_least("steps", steps, 0)
    if split not in ("train", "held_out"):
        raise ValueError(f"split must be 'train' or 'held_out', but is {split!r}.")

    store, contents = read_manifest(manifest)
    if split == "held_out":
        epochs = epochs or 1
        if not shuffle:
            shuffle = False
            seed = 0
    elif not contents.groups(split):
        raise JobError(f"{manifest} has no samples to train on.")
    if shuffle is None:
        shuffle = contents.shuffle
    plan = create_plan(store, contents, PlanOptions(split, rows_per_step, seed, shuffle, epochs))
    kind_ref: PluginRef[Kind[Any, Any]] = PluginRef("kind", contents.kind, Path(plugins) if plugins else None)
    kind = kind_ref.plugin(contents.recipes[contents.kind], kind_ref.plugin.Options(), store)
    return Loader(plan, partial(kind.collator, contents), rank, world_size, prefetch, steps)


def _check_at_least(name: str, value: int, minimum: int) -> None:
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
