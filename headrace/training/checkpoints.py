"""Saves and restores checkpoints: the trainable weights, the optimizer's state and the feed's position.

A checkpoint is a folder that is written atomically. It holds full tensors and not shards, so a run can resume
on any number of ranks.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from headrace.errors import CorruptFileError
from headrace.models.placement import spill
from headrace.parallel.fsdp import full_tensor, is_sharded, local_shard
from headrace.parallel.ranks import Ranks
from headrace.store.hashing import digest_file, digest_value
from headrace.store.paths import StorePath, ensure_local_folder, remove_folder, sorted_glob, write_folder
from headrace.store.versions import check_format
from headrace.training.feed import Feed
from headrace.training.optimizer import Optimizer
from headrace.training.selection import Selection, SelectionState

log = logging.getLogger(__name__)

FORMAT = 1

_WEIGHTS_FILE = "weights.safetensors"
_OPTIMIZER_FILE = "optimiser.safetensors"
_STATE_FILE = "state.json"


class CheckpointState(TypedDict):
    """The contents of a checkpoint's `state.json`."""

    format: int
    """The version of the checkpoint's layout."""
    step: int
    """The number of steps that had been taken."""
    seed: int
    """The job's seed. All randomness derives from it and the step, so no generator state is saved."""
    loader: dict[str, Any]
    """The result of `Feed.state_dict`, whose keys depend on the feed."""
    digests: dict[str, str]
    """By file name, the digest of each of the checkpoint's other files."""
    selection: NotRequired[SelectionState]
    """With `keep: best` or `patience`, the best step so far."""
    loss_scale: NotRequired[float]
    """In fp16, the factor by which the loss is multiplied."""
    checksum: NotRequired[str]
    """The digest of the keys above. Release 0.1.0 wrote none."""


class Checkpoints:
    """The checkpoints of one run. `save` and `restore` are collectives: every rank must call them."""

    def __init__(
        self,
        folder: StorePath,
        module: torch.nn.Module,
        optimizer: Optimizer,
        feed: Feed,
        ranks: Ranks,
        selection: Selection,
        scratch: Path,
    ) -> None:
        self._scratch = scratch
        self._folder = folder
        self._module = module
        self._optimizer = optimizer
        self._feed = feed
        self._ranks = ranks
        self._selection = selection

    def save(self, step: int, seed: int, keep: int) -> None:
        """Write the checkpoint after `step` steps from rank 0. Keep only the best and the newest `keep`."""
        weights = gather_to_main(trainable_state(self._module), self._ranks, self._scratch)
        optimizer_state = gather_to_main(self._optimizer.state_tensors(), self._ranks, self._scratch)
        if not self._ranks.is_main:
            return
        feed_state = self._feed.state_dict()
        with write_folder(self._path(step)) as staging:
            save_file(weights, staging / _WEIGHTS_FILE)
            save_file(optimizer_state, staging / _OPTIMIZER_FILE)
            digests = {path.name: digest_file(path) for path in staging.iterdir()}
            state = CheckpointState(format=FORMAT, step=step, seed=seed, loader=feed_state, digests=digests)
            if self._selection.state:
                state["selection"] = self._selection.state
            if self._optimizer.loss_scale:
                state["loss_scale"] = self._optimizer.loss_scale
            state["checksum"] = _checksum(json.loads(json.dumps(state)))
            (staging / _STATE_FILE).write_text(json.dumps(state))
        for path in self._list_complete()[:-keep]:
            if path != self._path(self._selection.kept_step or 0):
                remove_folder(path)

    def restore(self) -> int:
        """Load the newest intact checkpoint into the model, optimizer and feed. Return its step, or 0."""
        state = self._ranks.broadcast(self._find_newest_intact() if self._ranks.is_main else None)
        if state is None:
            return 0
        load_weights(self._path(state["step"]), self._module)
        with safe_open(ensure_local_folder(self._path(state["step"])) / _OPTIMIZER_FILE, "pt") as file:
            names = file.keys()
            self._optimizer.load_state_tensors((name, file.get_tensor(name)) for name in names)
        self._feed.load_state_dict(state["loader"])
        self._optimizer.loss_scale = state.get("loss_scale")
        self._selection.state = state.get("selection")
        return int(state["step"])

    def restore_weights(self, step: int) -> None:
        """Load the weights of an earlier checkpoint into the model."""
        self._ranks.broadcast(None)  # waits until rank 0 has written it
        load_weights(self._path(step), self._module)

    def _find_newest_intact(self) -> CheckpointState | None:
        """Return the state of the newest checkpoint that is intact, as is the best one that it names.

        The checkpoints after it are deleted, as is whatever an interrupted save left behind.
        """
        for leftover in set(sorted_glob(self._folder, "*")) - set(self._list_complete()):
            remove_folder(leftover)
        for path in reversed(self._list_complete()):
            try:
                state = read_intact_state(path)
                if "selection" in state and self._selection.job.training.keeps_best:
                    read_intact_state(self._path(state["selection"]["best_step"]))
                return state
            except ValueError as error:
                log.warning(
                    "Checkpoint %s is corrupt (%s). "
                    "Resuming from an earlier one, or from step 0 if there is none.",
                    path,
                    error,
                )
                remove_folder(path)
        return None

    def _path(self, step: int) -> StorePath:
        return self._folder / f"step-{step:08d}"

    def _list_complete(self) -> list[StorePath]:
        """Return the checkpoints that were written to the end, oldest first."""
        return [path for path in sorted_glob(self._folder, "step-*") if path.exists()]


def read_intact_state(checkpoint: StorePath) -> CheckpointState:
    """Return a checkpoint's state. Raise `ValueError` unless its files match their digests."""
    try:
        folder = ensure_local_folder(checkpoint)
        state: CheckpointState = json.loads((folder / _STATE_FILE).read_bytes())
        check_format(str(checkpoint), state["format"], FORMAT)
        _check_state(state, int(checkpoint.name.removeprefix("step-")))
        if any(digest_file(folder / name) != expected for name, expected in state["digests"].items()):
            raise ValueError("a file does not match its digest")
    except (FileNotFoundError, KeyError, TypeError, AttributeError, CorruptFileError) as error:
        raise ValueError(str(error)) from None
    return state


def load_weights(checkpoint: StorePath, module: torch.nn.Module) -> None:
    """Copy a checkpoint's weights into the module, which may be sharded."""
    with safe_open(ensure_local_folder(checkpoint) / _WEIGHTS_FILE, "pt") as file:
        for name, tensor in trainable_state(module).items():
            tensor.copy_(local_shard(file.get_tensor(name), tensor))


def read_weights(checkpoint: StorePath) -> dict[str, torch.Tensor]:
    """Return a checkpoint's weights, mapped from their file."""
    return load_file(ensure_local_folder(checkpoint) / _WEIGHTS_FILE)


def replace_trainable(module: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> None:
    """Make the module use these trained tensors as they are, whatever precision it was loaded in."""
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    for name in trainable_state(module):
        tensors[name].data = weights[name]


def _checksum(state: Mapping[str, object]) -> str:
    return digest_value({key: value for key, value in state.items() if key != "checksum"})


def _check_state(state: CheckpointState, step: int) -> None:
    """Raise `ValueError` unless the state is that which was saved after `step` steps."""
    if state["step"] != step or state["loader"].get("step", step) != step:
        raise ValueError(f"{_STATE_FILE} is not that of step {step}")
    if state.get("checksum", _checksum(state)) != _checksum(state):
        raise ValueError(f"{_STATE_FILE} does not match its checksum")


def trainable_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters that require a gradient and the persistent buffers, by name and without a copy.

    Frozen parameters need no checkpoint: they come from the base model, which the run's id fixes.
    """
    persistent_names = module.state_dict(keep_vars=True).keys()
    parameters = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    return parameters | {name: buffer for name, buffer in module.named_buffers() if name in persistent_names}


def gather_to_main(
    tensors: Mapping[str, torch.Tensor], ranks: Ranks, scratch: Path
) -> dict[str, torch.Tensor]:
    """Return the full tensors on the CPU on rank 0, and an empty dict on other ranks.

    This is a collective: every rank must call it, with the same names. Sharded tensors may not fit in memory
    together, so each goes to a file in `scratch` once it is gathered.
    """
    gathered = {}
    for name in sorted(tensors):
        tensor = full_tensor(tensors[name])
        if ranks.is_main:
            gathered[name] = (
                spill(tensor, scratch) if is_sharded(tensors[name]) else tensor.cpu().contiguous()
            )
    return gathered
