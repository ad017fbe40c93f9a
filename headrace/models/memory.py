"""Estimates a run's memory by part, and chooses passes that fit. docs/reference/hardware.md says how."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from headrace.models.correction import RANK
from headrace.models.loading import MAX_RESIDENT_SHARE
from headrace.models.passes import Passes
from headrace.models.precision import DTYPES, choose_precision
from headrace.models.shape import ModelShape
from headrace.settings.job import Execution, Precision, Training

GIB = 2**30

MAX_LOGITS_PER_CHUNK = {"cpu": 1 << 24, "cuda": 1 << 28}

# Each is by device type.
_RUNTIME_BYTES = {"cpu": int(0.55 * GIB), "cuda": int(1.0 * GIB)}
"""Python and its libraries, or the CUDA context and its workspaces."""
_ALLOCATOR_FACTOR = {"cpu": 1.3, "cuda": 1.15}
"""What the allocator holds for each byte of short-lived tensors."""
_MIN_PASS_TOKENS = {"cpu": 512, "cuda": 2048}
"""Smaller passes are slower than larger ones with activation checkpointing."""

_CPU_ACTIVATION_BYTES = int(0.95 * GIB)
"""On the CPU, passes with more activations than this are no faster."""
_USABLE_SHARE = 0.95
_NF4_BYTES = 0.5 + 1 / 64 + 4 / 64 / 256
"""Four bits, and a quantized scale for each block of 64 weights."""
_ADAMW_8BIT_BYTES = 2 + 8 / 256


@dataclass(frozen=True)
class Workload:
    """What an objective asks of the hardware."""

    shape: ModelShape
    sample_tokens: int
    """The length of the longest sample, which no pass can be smaller than."""
    row_tokens: int
    """The most tokens in one of a step's `rows_per_step` rows."""
    pass_tokens: Mapping[str, int]
    """By device type, the size above which passes get no faster."""
    holds_step: bool = False
    """Whether the activations of all passes of a step are kept until its one backward pass."""
    takes_lora: bool = True
    is_stored_in_4_bits: bool = False


@dataclass(frozen=True)
class MemoryPlan:
    """The memory of one rank, which has `capacity` bytes on a device of this type."""

    workload: Workload
    training: Training
    execution: Execution
    device_type: str
    capacity: int

    @cached_property
    def precision(self) -> Precision:
        return choose_precision(self.training.precision, self.device_type)

    @cached_property
    def passes(self) -> Passes:
        """The largest useful passes that fit, with activation checkpointing for those that need it."""
        workload, execution = self.workload, self.execution
        room = _USABLE_SHARE * self.capacity - sum(self._fixed_parts.values()) - self._logit_bytes(1 << 30)
        fitting = self._count_fitting(room, checkpoints=False)
        tokens = max_tokens = workload.pass_tokens[self.device_type]
        if self.device_type == "cpu" and not workload.holds_step:
            useful = self._count_fitting(_CPU_ACTIVATION_BYTES, checkpoints=False)
            tokens = min(tokens, max(useful, _MIN_PASS_TOKENS["cpu"]))
            if self._is_quantized:  # the job asks to save memory, however much the machine has
                fitting = min(fitting, useful)

        checkpoint_above = None
        if execution.activation_checkpointing:
            checkpoint_above, fitting = 0, self._count_fitting(room, checkpoints=True)
        elif execution.may_checkpoint:
            checkpoint_above = max(fitting, 1)
            if fitting < _MIN_PASS_TOKENS[self.device_type]:
                fitting = self._count_fitting(room, checkpoints=True)
        if not workload.holds_step:
            tokens = max(min(tokens, fitting), 1)
        # The longest sample must fit in any case, and so does a tree of its size.
        tree_tokens = max(min(max_tokens, fitting), workload.sample_tokens)
        if execution.micro_rows:
            tokens = tree_tokens = execution.micro_rows * workload.row_tokens
        if checkpoint_above and checkpoint_above >= self._longest_possible(tokens):
            checkpoint_above = None
        return Passes(tokens, checkpoint_above, execution.may_checkpoint, tree_tokens)

    @cached_property
    def parts(self) -> dict[str, int]:
        """The bytes of each part at the peak of training."""
        largest = self._longest_possible(self.passes.tokens)
        # The largest pass without checkpointing may need more than the largest of all.
        sizes = largest, min(largest, self.passes.checkpoint_above or 0) * (not self.workload.holds_step)
        activations = max(size * self._token_bytes(self.passes.checkpoints(size)) for size in sizes)
        parts = {**self._fixed_parts, "activations": activations, "logits": self._logit_bytes(largest)}
        if self.training.lora:  # without gradients and their state to come, the probe may be the peak
            parts["copies"] += max(self._probe_bytes - activations - parts["logits"], 0)
        return {name: round(size) for name, size in parts.items() if size}

    @cached_property
    def scoring_bytes(self) -> int:
        """The peak of scoring, which loads the model without an adapter and does not quantize it."""
        shape, tokens, weights = self.workload.shape, self.workload.sample_tokens, self._scored_bytes
        by_layer = (shape.outer_weights + shape.layer_weights) * self._item_bytes
        if self._shards > 1:
            weights = weights / self._shards + by_layer
        elif self.scores_by_layer:
            weights = min(weights, by_layer)
        activations = tokens * self._layer_token_bytes + self._logit_bytes(tokens)
        return round(_RUNTIME_BYTES[self.device_type] + weights + max(activations, self._probe_bytes))

    @property
    def scores_by_layer(self) -> bool:
        """Whether scoring leaves the weights in their files, and reads a layer at a time."""
        is_large = self._scored_bytes > MAX_RESIDENT_SHARE * self.capacity
        can_stream = self._shards == 1 and not self.workload.is_stored_in_4_bits
        return can_stream and (is_large or (self._is_quantized and self.device_type == "cpu"))

    @property
    def min_bytes(self) -> int:
        """The peak with the smallest passes, which is the least memory that the run can do with."""
        return replace(self, capacity=1).peak_bytes

    @property
    def peak_bytes(self) -> int:
        return max(sum(self.parts.values()), self.scoring_bytes)

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.capacity

    @cached_property
    def _fixed_parts(self) -> dict[str, float]:
        """The parts that do not depend on the size of a pass."""
        shape, lora, shards = self.workload.shape, self.training.lora, self._shards
        trained = shape.count_adapter(lora) if lora else shape.weights - shape.frozen_weights
        weights = self._frozen_bytes + 4 * trained if lora else 4 * shape.weights
        in_8_bits = max(trained - shape.embedding_weights * (not lora), 0) * (
            self.training.optimizer != "adamw"
        )
        if shards > 1:  # the outer weights and two layers are gathered, and their gradients are reduced
            gathered = shape.outer_weights + 2 * shape.layer_weights
            copies = gathered * (self._item_bytes if lora else 2 * self._item_bytes + 4)
        elif lora:  # a quantized matrix is expanded for its product
            correction = 4 * RANK * sum(matrix.inputs + matrix.outputs for matrix in shape.matrices)
            copies = (shape.layer_weights * self._item_bytes + correction) * self._is_quantized
        elif self.precision != "fp32":  # the head and its gradient in half precision, or a layer's matrices
            copies = 4 * max(shape.embedding_weights, shape.layer_weights)
        else:
            copies = 0
        if self.device_type == "cuda" and not lora and shards == 1:  # the embedding's dense gradient
            copies += 4 * shape.embedding_weights
        return {
            "weights": weights / shards,
            "gradients": 4 * trained / shards,
            "optimizer": (_ADAMW_8BIT_BYTES * in_8_bits + 8 * (trained - in_8_bits)) / shards,
            "copies": copies,
            "runtime": _RUNTIME_BYTES[self.device_type],
        }

    @property
    def _scored_bytes(self) -> float:
        workload = self.workload
        return (
            self._frozen_bytes if workload.is_stored_in_4_bits else workload.shape.weights * self._item_bytes
        )

    @property
    def _probe_bytes(self) -> int:
        """The largest module in fp32, to which the probe for packing widens one at a time."""
        shape = self.workload.shape
        is_widened = self.precision != "fp32" and shape.vocabulary > 0
        return 4 * max(shape.vocabulary * shape.hidden, shape.layer_weights) * is_widened

    @property
    def _frozen_bytes(self) -> float:
        shape = self.workload.shape
        quantized = shape.quantized_weights * self._is_quantized
        return quantized * _NF4_BYTES + (shape.weights - quantized) * self._item_bytes

    @property
    def _layer_token_bytes(self) -> float:
        """What a layer keeps of one token for the backward pass."""
        shape = self.workload.shape
        values = 1.4 * shape.layer_outputs * self._item_bytes + 2 * shape.hidden * 4
        return _ALLOCATOR_FACTOR[self.device_type] * values

    def _token_bytes(self, checkpoints: bool) -> float:
        """Return the activations of one token. A backward pass needs about another layer's worth."""
        shape = self.workload.shape
        if checkpoints:  # only each layer's input is kept
            stream_bytes = self._item_bytes if self.training.lora or self._shards > 1 else 4
            return shape.layers * shape.hidden * stream_bytes + 2 * self._layer_token_bytes
        return (shape.layers + 1) * self._layer_token_bytes

    def _logit_bytes(self, tokens: int) -> float:
        """Return the size of a chunk of logits and of their fp32 logprobs."""
        logits = min(tokens * self.workload.shape.vocabulary, MAX_LOGITS_PER_CHUNK[self.device_type])
        return logits * (4 + self._item_bytes)

    def _count_fitting(self, room: float, *, checkpoints: bool) -> int:
        return int(max(room, 0) // self._token_bytes(checkpoints))

    def _longest_possible(self, pass_tokens: int) -> int:
        """Return the most tokens whose activations exist at once."""
        workload, rows = self.workload, self.training.rows_per_step
        rank_tokens = -(-rows // self.execution.world_size) * workload.row_tokens
        return (
            rank_tokens if workload.holds_step else max(min(pass_tokens, rank_tokens), workload.sample_tokens)
        )

    @property
    def _item_bytes(self) -> int:
        return DTYPES[self.precision].itemsize

    @property
    def _is_quantized(self) -> bool:
        return bool(self.training.quantize) or self.workload.is_stored_in_4_bits

    @property
    def _shards(self) -> int:
        return self.execution.world_size if self.execution.parallel == "fsdp" else 1
