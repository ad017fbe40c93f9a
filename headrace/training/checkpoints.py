"""Checkpoints: trained weights, the optimiser and the loader's state. Each appears whole or not at all.

They hold whole tensors, so one that any number of ranks wrote resumes on any other.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from headrace.errors import CorruptFileError
from headrace.parallel.fsdp import full_tensor, local_shard
from headrace.parallel.ranks import Ranks
from headrace.store.hashing import digest_file
from headrace.store.paths import StorePath, local_folder, remove_folder, sorted_glob, write_folder
from headrace.store.versions import check_format
from headrace.training.feed import Feed
from headrace.training.optimizer import Optimizer

log = logging.getLogger(__name__)

FORMAT = 1


class Checkpoints:
    """All ranks call its methods."""

    def __init__(
        self, folder: StorePath, module: torch.nn.Module, optimizer: Optimizer, feed: Feed, ranks: Ranks
    ) -> None:
        self._folder, self._module, self._optimizer, self._feed, self._ranks = (
            folder,
            module,
            optimizer,
            feed,
            ranks,
        )

    def save(self, step: int, seed: int, keep: int) -> None:
        """All randomness derives from `seed` and the step, so those two are the random state."""
        weights = on_leader(trained_weights(self._module), self._ranks)
        moments = on_leader(self._optimizer.tensors(), self._ranks)
        if not self._ranks.is_main:
            return
        state = {"format": FORMAT, "step": step, "seed": seed, "loader": self._feed.state_dict()}
        with write_folder(self._folder / f"step-{step:08d}") as draft:
            save_file(weights, draft / "weights.safetensors")
            save_file(moments, draft / "optimiser.safetensors")
            state["digests"] = {path.name: digest_file(path) for path in draft.iterdir()}
            (draft / "state.json").write_text(json.dumps(state))
        for old in self._saved()[:-keep]:
            remove_folder(old)

    def restore(self) -> int:
        """Loads the newest checkpoint that is whole, and returns the steps that it had taken."""
        newest = self._ranks.broadcast(self._newest() if self._ranks.is_main else None)
        if newest is None:
            return 0
        folder, state = local_folder(self._folder / newest[0]), newest[1]
        with safe_open(folder / "weights.safetensors", "pt") as file:
            for name, tensor in trained_weights(self._module).items():
                tensor.copy_(local_shard(file.get_tensor(name), tensor))
        with safe_open(folder / "optimiser.safetensors", "pt") as file:
            self._optimizer.load_tensors((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        self._feed.load_state_dict(state["loader"])
        return int(state["step"])

    def _newest(self) -> tuple[str, dict[str, Any]] | None:
        for leftover in set(sorted_glob(self._folder, "*")) - set(self._saved()):
            remove_folder(leftover)
        for path in reversed(self._saved()):
            try:
                folder = local_folder(path)
                state = json.loads((folder / "state.json").read_bytes())
                check_format(str(path), state.get("format"), FORMAT)
                if any(digest_file(folder / name) != expected for name, expected in state["digests"].items()):
                    raise ValueError("a file does not match its digest")
                return path.name, state
            except (FileNotFoundError, KeyError, ValueError, CorruptFileError) as error:
                log.warning("%s is damaged (%s), so the run goes on from before it.", path, error)
                remove_folder(path)
        return None

    def _saved(self) -> list[StorePath]:
        return [path for path in sorted_glob(self._folder, "step-*") if path.exists()]


def trained_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Frozen weights come from the base model, which the run's id fixes."""
    stored = module.state_dict().keys()
    trained = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    return trained | {name: buffer for name, buffer in module.named_buffers() if name in stored}


def on_leader(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> dict[str, torch.Tensor]:
    """Whole, and in the leader's main memory. The other ranks get nothing."""
    each = ((name, full_tensor(tensors[name])) for name in sorted(tensors))
    return {name: tensor.cpu().contiguous() for name, tensor in each if ranks.is_main}
