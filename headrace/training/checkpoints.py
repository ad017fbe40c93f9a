"""Checkpoints: trained weights, the optimiser and the loader's state. Each appears whole or not at all."""

import json
import logging
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from headrace.digests import digest_file
from headrace.store import check_format, writing_folder
from headrace.training.feed import Feed
from headrace.training.optimiser import Optimiser

log = logging.getLogger(__name__)

FORMAT = 1


class Checkpoints:
    def __init__(self, folder: Path, module: torch.nn.Module, optimiser: Optimiser, feed: Feed) -> None:
        self._folder, self._module, self._optimiser, self._feed = folder, module, optimiser, feed

    def save(self, step: int, seed: int, keep: int) -> None:
        """All randomness derives from `seed` and the step, so those two are the random state."""
        state = {"format": FORMAT, "step": step, "seed": seed, "loader": self._feed.state_dict()}
        with writing_folder(self._folder / f"step-{step:08d}") as draft:
            save_file(
                {name: t.contiguous() for name, t in self._weights().items()}, draft / "weights.safetensors"
            )
            save_file(self._optimiser.tensors(), draft / "optimiser.safetensors")
            state["digests"] = {path.name: digest_file(path) for path in draft.iterdir()}
            (draft / "state.json").write_text(json.dumps(state))
        for old in self._saved()[:-keep]:
            _remove(old)

    def restore(self) -> int:
        """Loads the newest checkpoint that is whole, and returns the steps that it had taken."""
        for leftover in self._folder.glob(".*"):
            shutil.rmtree(leftover)
        for path in reversed(self._saved()):
            try:
                state = json.loads((path / "state.json").read_bytes())
                check_format(str(path), state.get("format"), FORMAT)
                if any(digest_file(path / name) != expected for name, expected in state["digests"].items()):
                    raise ValueError("a file does not match its digest")
                weights = load_file(path / "weights.safetensors")
                moments = load_file(path / "optimiser.safetensors")
            except (FileNotFoundError, KeyError, ValueError, SafetensorError) as error:
                log.warning("%s is damaged (%s), so the run goes on from before it.", path, error)
                _remove(path)
                continue
            for name, tensor in self._weights().items():
                tensor.copy_(weights[name])
            self._optimiser.load_tensors(moments)
            self._feed.load_state_dict(state["loader"])
            return int(state["step"])
        return 0

    def _saved(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"))

    def _weights(self) -> dict[str, torch.Tensor]:
        """Frozen weights come from the base model, which the run's id fixes."""
        stored = self._module.state_dict().keys()
        trained = {name: p.detach() for name, p in self._module.named_parameters() if p.requires_grad}
        return trained | {name: buffer for name, buffer in self._module.named_buffers() if name in stored}


def _remove(path: Path) -> None:
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")))
