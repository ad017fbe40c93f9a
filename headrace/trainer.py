"""A `transformers.Trainer` that trains on the data that `headrace prepare` wrote."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

from headrace.causal.batch import PackedBatch
from headrace.causal.forward import Forward
from headrace.causal.micro_batch import make_micro_batch
from headrace.loader import load
from headrace.manifest import read_manifest
from headrace.plans.batch import Batch

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that takes the `manifest` of a chat or text job in place of `train_dataset`.

        from transformers import AutoModelForCausalLM, TrainingArguments
        from headrace.trainer import Trainer

        model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        arguments = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1)
        Trainer(model, arguments, manifest=manifest).train()

    `manifest` is the path that `headrace prepare --json` reports. The model must have the tokenizer that the
    data was prepared with, which is not checked. All other arguments go to the base class.

    - Batches. `per_device_train_batch_size` counts rows, each of which packs samples into `seq_len` tokens. A
      step has that many rows x `gradient_accumulation_steps` x world size. Their order follows `data_seed`,
      or else `seed`. If `max_steps` is not set, training sets it from `num_train_epochs`.
    - Loss. As in `headrace run`, no sample attends to another, and the weighted cross-entropy is divided by
      the trained tokens of the whole step. A mixture of experts adds its router loss. `compute_loss_func` and
      label smoothing do not apply. Unlike `headrace run`, it neither chunks logits nor shares prefixes.
    - Resuming. `resume_from_checkpoint` goes straight to the next step's batch, on any number of ranks, as
      long as the seed and the rows of a step stay the same. For this it sets `ignore_data_skip`.
    - Evaluation. The manifest's held-out split is not used. An `eval_dataset` goes to the base class.

    `train` raises `ValueError` when it meets an image or preferences, or if one process sees several GPUs.
    Start one process for each GPU with `torchrun`.
    """

    def __init__(self, *args: Any, manifest: str | Path, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._manifest = manifest
        self.args.ignore_data_skip = True  # the loader seeks, so no batch needs to be read and skipped
        self.loss_is_scaled_for_ga = True  # `compute_loss` divides by the tokens of the whole step

    def get_train_dataloader(self) -> DataLoader[PackedBatch]:
        """Return this rank's batches from the current step on, one for each gradient accumulation step."""
        args = self.args
        batch_size = args.per_device_train_batch_size
        if args.n_gpu > 1:
            raise ValueError(
                "Start one process for each GPU, with torchrun: DataParallel cannot split a row."
            )
        _ = self._forward  # the probe needs fp32, so it comes before `accelerate` wraps the model
        open_loader = partial(
            load,
            self._manifest,
            rows_per_step=batch_size * args.gradient_accumulation_steps * args.world_size,
            rank=args.process_index,
            world_size=args.world_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
        )
        if args.max_steps < 0:
            args.max_steps = math.ceil(args.num_train_epochs * (open_loader(epochs=1).steps or 0))
        loader = open_loader()

        def split_steps() -> Iterator[PackedBatch]:
            loader.seek(self.state.global_step)  # by now a checkpoint's state has been loaded
            for batch in loader:
                if "is_chosen" in batch:
                    raise ValueError(
                        "This Trainer would imitate the rejected replies too. Use `headrace run`."
                    )
                if any(map(any, batch["images"])):
                    raise ValueError("This Trainer takes no images. Train on them with `headrace run`.")
                for start in range(0, len(batch["lengths"]), batch_size):
                    rows = slice(start, start + batch_size)
                    yield {
                        "input_ids": batch["input_ids"][rows],
                        "loss_weights": batch["loss_weights"][rows],
                        "lengths": batch["lengths"][rows],
                        "denominator": batch["denominator"],
                    }

        # Not prepared by `accelerate`, which would shard this rank's rows over the ranks again.
        return DataLoader(_GeneratorDataset(split_steps), batch_size=None)

    def training_step(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Run the base class's forward and backward pass with packed attention, if the model allows it."""
        with self._forward.attention():
            return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        """Return a `PackedBatch`'s part of the step's loss. Any other batch goes to the base class."""
        if "lengths" not in inputs:  # a batch of the caller's `eval_dataset`
            return super().compute_loss(model, inputs, *args, **kwargs)
        samples = make_micro_batch(inputs, range(len(inputs["lengths"])), self.args.device)
        assert samples is not None
        total = torch.zeros((), device=self.args.device)
        for micro_batch in self._forward.split(samples):
            output = self._forward(micro_batch, wrapper=model)
            targets = micro_batch.target_indices
            losses = cross_entropy(output.values.float(), micro_batch.input_ids[targets], reduction="none")
            total = total + losses @ micro_batch.weights[targets]
            if output.router_loss is not None:
                total = total + output.router_loss * len(targets)
        # Older releases of `transformers` divide by the accumulation steps, whatever they are told.
        if not (hasattr(transformers.Trainer, "loss_is_scaled_for_ga") or self.compute_loss_func):
            total = total * self.current_gradient_accumulation_steps
        # DDP averages the ranks' gradients, and this loss needs their sum.
        return total / inputs["denominator"] * self.args.world_size

    @cached_property
    def _forward(self) -> Forward:
        """The model's forward pass. Creating it probes the model on its device."""
        _, manifest = read_manifest(self._manifest)
        return Forward(self.accelerator.unwrap_model(self.model), manifest.capacity)


class _GeneratorDataset(IterableDataset[PackedBatch]):
    """A dataset that calls a generator function each time it is iterated."""

    def __init__(self, generate: Callable[[], Iterator[PackedBatch]]) -> None:
        self._generate = generate

    def __iter__(self) -> Iterator[PackedBatch]:
        return self._generate()
