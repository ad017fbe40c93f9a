"""Trains on a manifest with `transformers.Trainer`."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

from headrace.causal.forward import Forward
from headrace.causal.micro_batch import make_micro_batch
from headrace.loader import load
from headrace.manifest import read_manifest
from headrace.plans.batch import Batch

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """Takes `manifest` in place of `train_dataset`, for chat and text data.

    A step has `per_device_train_batch_size` x `gradient_accumulation_steps` x world size rows. Its loss is
    that of `headrace run`, and `resume_from_checkpoint` goes straight to the next step's batch.
    """

    def __init__(self, *args: Any, manifest: str | Path, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._manifest = manifest
        self.args.ignore_data_skip = True  # the loader seeks
        self.loss_is_scaled_for_ga = True

    def get_train_dataloader(self) -> DataLoader[Batch]:
        args = self.args
        rows = args.per_device_train_batch_size
        if args.n_gpu > 1:
            raise ValueError(
                "Start one process for each GPU, with torchrun: DataParallel cannot split a row."
            )
        opened = partial(
            load,
            self._manifest,
            rows_per_step=rows * args.gradient_accumulation_steps * args.world_size,
            rank=args.process_index,
            world_size=args.world_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
        )
        if args.max_steps < 0:
            args.max_steps = math.ceil(args.num_train_epochs * (opened(epochs=1).steps or 0))
        loader = opened()

        def micro_batches() -> Iterator[Batch]:
            loader.seek(self.state.global_step)
            for batch in loader:
                if any(map(any, batch["images"])):
                    raise ValueError("This Trainer takes no images. Train on them with `headrace run`.")
                for start in range(0, len(batch["lengths"]), rows):
                    cut = {
                        key: batch[key][start : start + rows]
                        for key in ("input_ids", "loss_weights", "lengths")
                    }
                    yield {**cut, "denominator": batch["denominator"]}

        # Not prepared by `accelerate`, which would deal this rank's rows out again.
        return DataLoader(_Stream(micro_batches), batch_size=None)

    def training_step(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> torch.Tensor:
        with self._forward.attention():
            return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if "lengths" not in inputs:  # the caller's own `eval_dataset`
            return super().compute_loss(model, inputs, *args, **kwargs)
        samples = make_micro_batch(inputs, range(len(inputs["lengths"])), self.args.device)
        assert samples is not None
        total = torch.zeros((), device=self.args.device)
        for each in self._forward.split(samples):
            output = self._forward(each, through=model)
            losses = cross_entropy(output.values.float(), each.input_ids[each.targets], reduction="none")
            total = total + losses @ each.weights[each.targets]
            if output.router_loss is not None:
                total = total + output.router_loss * len(each.targets)
        return total / inputs["denominator"] * self.args.world_size  # the ranks' gradients are averaged

    @cached_property
    def _forward(self) -> Forward:
        return Forward(self.accelerator.unwrap_model(self.model), read_manifest(self._manifest)[1].capacity)


class _Stream(IterableDataset[Batch]):
    def __init__(self, batches: Callable[[], Iterator[Batch]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self._batches()
