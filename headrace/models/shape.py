"""The sizes of a model that decide its memory, counted from its configuration alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import transformers
from torch import nn

from headrace.models.lora import apply_lora
from headrace.models.placement import is_experts
from headrace.models.quantization import list_unquantized
from headrace.models.resolve import Model
from headrace.parallel.fsdp import list_layers
from headrace.settings.job import Lora


class Matrix(NamedTuple):
    """A linear layer."""

    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class ModelShape:
    """A model's numbers of weights, and of the values that it computes for a token."""

    weights: int
    """The number of all weights."""
    frozen_weights: int
    """Those that are never trained, such as the weights of music's text encoder."""
    layer_weights: int
    """Those of the largest layer."""
    outer_weights: int
    """Those outside the layers: the embeddings, the final norm and the head."""
    embedding_weights: int
    matrices: list[Matrix]
    """The linear layers other than the head, which LoRA adapts."""
    quantized_weights: int
    """Those that `quantize` shrinks."""
    layers: int
    hidden: int
    layer_outputs: int
    """The outputs of a layer's matrices for one token, as a mean over the layers. Idle experts add none."""
    vocabulary: int
    """The width of the logits, or 0 if there are none."""
    build_mixture: Callable[[], Any] | None
    """Builds the model again, if it is a mixture of experts."""

    @classmethod
    def from_config(cls, architecture: Any, source: Model, *, trust_remote_code: bool = False) -> Self | None:
        """Count the model that an Auto class builds. Return None if it cannot, from the configuration."""
        options = {"trust_remote_code": trust_remote_code}
        return cls.count(
            lambda: architecture.from_config(
                transformers.AutoConfig.from_pretrained(source.folder, **options), **options
            )
        )

    @classmethod
    def count(cls, build: Callable[[], Any]) -> Self | None:
        """Count the model that `build` returns, without allocating it. Return None if that fails."""
        try:
            with torch.device("meta"):
                return cls._of(build)
        except (ValueError, OSError, KeyError, AttributeError, ImportError, RuntimeError):
            return None

    @classmethod
    def _of(cls, build: Callable[[], Any]) -> Self:
        model = build()
        head, config = model.get_output_embeddings(), model.config.get_text_config()
        all_layers = list(list_layers(model))
        stack = model.get_decoder() if hasattr(model.config, "vision_config") else model
        layers = [layer for layer in list_layers(stack) if _count(layer, only_trained=True)] or [model]
        matrices = [
            matrix for matrix in _list_matrices(model) if model.get_submodule(matrix.name) is not head
        ]
        hidden = min(next(_list_matrices(layers[0]))[1:], default=0)
        hidden = getattr(config, "hidden_size", hidden)
        outputs = sum(matrix.outputs for layer in layers for matrix in _list_matrices(layer))
        for experts in (module for layer in layers for module in layer.modules() if is_experts(module)):
            count: Any = experts.num_experts
            active = getattr(config, "num_experts_per_tok", None) or count
            outputs += active * (_count(experts) // count // hidden + hidden)
        kept = list_unquantized(model.config.to_dict())
        return cls(
            weights=_count(model),
            frozen_weights=_count(model) - _count(model, only_trained=True),
            layer_weights=max(map(_count, layers)),
            outer_weights=_count(model) - sum(map(_count, all_layers)),
            embedding_weights=max(_count(m) for m in model.modules() if isinstance(m, nn.Embedding)),
            matrices=matrices,
            quantized_weights=sum(m.inputs * m.outputs for m in matrices if not m.name.endswith(kept)),
            layers=len(layers),
            hidden=hidden,
            layer_outputs=outputs // len(layers),
            vocabulary=len(head.weight) if head is not None else 0,
            build_mixture=build if any(map(is_experts, model.modules())) else None,
        )

    def count_adapter(self, lora: Lora) -> int:
        """Return the number of weights that LoRA adds."""
        if self.build_mixture:  # `peft` adapts the experts and routers of some architectures only
            with torch.device("meta"):
                return _count(apply_lora(self.build_mixture(), lora), only_trained=True)
        suffixes = tuple(f".{name}" for name in lora.modules) if lora.modules else ("",)
        return sum(
            lora.rank * (m.inputs + m.outputs) for m in self.matrices if f".{m.name}".endswith(suffixes)
        )


def _count(module: nn.Module, *, only_trained: bool = False) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad or not only_trained)


def _list_matrices(model: nn.Module) -> Iterator[Matrix]:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            yield Matrix(name, module.in_features, module.out_features)
        elif isinstance(module, transformers.Conv1D):
            yield Matrix(name, *module.weight.shape)
