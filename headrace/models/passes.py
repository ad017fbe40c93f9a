"""How large a run's forward passes are, and which of them use activation checkpointing."""

from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.errors import JobError


@dataclass
class Passes:
    """The limits that a learner cuts a step by. They change the gradient only by rounding.

    A learner calls `begin` before each pass. If the pass runs out of memory, the loop calls `shrink`.
    """

    tokens: int = 2048
    """The most tokens in a pass. A sample that is longer has a pass to itself."""
    checkpoint_above: int | None = None
    """A pass with more tokens than this uses activation checkpointing. With None, no pass does."""
    may_checkpoint: bool = True
    planned_tree_tokens: int = 0
    """What a prefix tree may grow to, where passes of `tokens` would each compute a long prefix again."""
    is_shrunk: bool = False
    """Whether the run has been out of memory, so that the limits are no longer the planned ones."""
    _latest: tuple[int, bool] | None = field(default=None, compare=False)
    _switches: list[Any] | None = field(default=None, compare=False)

    @property
    def tree_tokens(self) -> int:
        """The most distinct tokens in a prefix tree."""
        return self.tokens if self.is_shrunk else max(self.tokens, self.planned_tree_tokens)

    def begin(self, model: Any, tokens: int, *, is_divisible: bool) -> None:
        """Note the size of the next pass, and turn activation checkpointing on or off for it."""
        self._latest = tokens, is_divisible
        if self.checkpoint_above is not None and not model.supports_gradient_checkpointing:
            if not self.checkpoint_above:
                raise JobError(f"train.activation_checkpointing: {type(model).__name__} does not support it.")
            self.checkpoint_above, self.may_checkpoint = None, False
        if self._switches is None and self.checkpoints(tokens):
            self._switches = _enable_checkpointing(model)
        for module in self._switches or ():
            module.gradient_checkpointing = self.checkpoints(tokens)

    def checkpoints(self, tokens: int) -> bool:
        """Return whether a pass of this size uses activation checkpointing."""
        return self.checkpoint_above is not None and tokens > self.checkpoint_above

    def shrink(self) -> bool:
        """Make the latest pass need less memory: halve it, or else checkpoint it. Return False if neither."""
        if self._latest is None:
            return False
        (tokens, is_divisible), self._latest = self._latest, None
        if is_divisible and self.tree_tokens > 1:
            self.tokens = max(min(tokens, self.tokens) // 2, 1)
        elif self.may_checkpoint and not self.checkpoints(tokens):
            self.checkpoint_above = max(tokens // 2, 1)
        else:
            return False
        self.is_shrunk = True
        return True

    def __str__(self) -> str:
        size = f"passes of up to {self.tokens:,} tokens" if self.tokens > 1 else "passes of one sample"
        if self.checkpoint_above is None:
            return size
        which = f" for those above {self.checkpoint_above:,}" if self.checkpoint_above > 1 else ""
        return f"{size}, with activation checkpointing{which}"


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. The CPU's allocator and cuBLAS raise a plain `RuntimeError`."""
    phrases = "can't allocate memory", "out of memory", "ALLOC_FAILED", "bad_alloc"
    is_plain = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _enable_checkpointing(model: Any) -> list[Any]:
    """Turn activation checkpointing on, and return the modules whose `gradient_checkpointing` switches it."""
    # `transformers` has renamed the method, and warns of the old name.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    return [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
