"""Loads a cross-encoder, and scores pairs of token ids with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from headrace.errors import JobError
from headrace.models import Model
from headrace.models.dropout import fast_dropout
from headrace.models.loading import LoadOptions, load_model
from headrace.models.precision import autocast
from headrace.plugins.reranking.pairs import Pair
from headrace.plugins.retrieval.micro_batches import PASS_TOKENS, pad, split_by_length


class OneScoreArchitecture:
    """Lets `load_model` build any encoder with a head that gives one score, which may be new."""

    def from_pretrained(self, name: str, /, **kwargs: Any) -> Any:
        return AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, **kwargs)

    def from_config(self, config: Any, /, **kwargs: Any) -> Any:
        config.num_labels = 1
        return AutoModelForSequenceClassification.from_config(config, **kwargs)


def has_head(model: Model) -> bool:
    """Return whether a model already scores pairs. Raise `JobError` if it classifies them instead."""
    if not any(
        name.endswith("ForSequenceClassification") for name in model.config.get("architectures") or ()
    ):
        return False
    if (labels := len(model.config.get("id2label") or "01")) != 1:
        raise JobError(f"model: {model.name} gives {labels} scores for a pair, and a reranker gives one.")
    return True


def load_cross_encoder(model: Model, options: LoadOptions, trust_remote_code: bool) -> Any:
    """Load `model` as a `transformers` model that gives one score."""
    has_head(model)
    return load_model(OneScoreArchitecture(), model, options, trust_remote_code)


class Reranker(torch.nn.Module):
    """A cross-encoder and its tokenizer."""

    def __init__(self, model: Model, options: LoadOptions, trust_remote_code: bool) -> None:
        super().__init__()
        self.network = load_cross_encoder(model, options, trust_remote_code)
        self.tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=trust_remote_code)
        self.dtype = options.dtype
        if self.tokenizer.pad_token_id is None:
            raise JobError(
                f"model: the tokenizer of {model.name} has no padding token, which a reranker needs."
            )
        if getattr(self.network.config, "pad_token_id", None) is None:  # a decoder finds its last token by it
            self.network.config.pad_token_id = self.tokenizer.pad_token_id
        for layer in self.network.modules():
            if type(layer) is torch.nn.Linear and layer.out_features == 1 and self.dtype != torch.float32:
                layer.register_forward_hook(_score_in_fp32)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, pairs: Sequence[Pair]) -> torch.Tensor:
        """Return the float32 scores `[pairs]` of one micro-batch."""
        ids, mask = pad([pair.ids for pair in pairs], self.tokenizer.pad_token_id)
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if "token_type_ids" in self.tokenizer.model_input_names:
            inputs["token_type_ids"] = pad([pair.types for pair in pairs], 0)[0]
        with autocast(self.device, self.dtype), fast_dropout(self.network):
            logits: torch.Tensor = self.network(
                **{name: each.to(self.device) for name, each in inputs.items()}
            ).logits
        return logits[:, 0].float()

    def score(
        self, pairs: Sequence[Pair], max_pairs: int | None = None, max_tokens: int | None = None
    ) -> torch.Tensor:
        """Return the scores of any number of pairs in their order, from passes that need little padding."""
        lengths = [(0, len(pair.ids)) for pair in pairs]
        passes = list(split_by_length(lengths, max_pairs, max_tokens or PASS_TOKENS[self.device.type]))
        scores = torch.cat([self([pairs[n] for n in indices]) for indices in passes])
        return scores[np.argsort([n for indices in passes for n in indices]).tolist()]


def _score_in_fp32(layer: Any, inputs: tuple[torch.Tensor, ...], _: object) -> torch.Tensor:
    """Compute the last layer again. Half precision has too few values, so many passages would tie."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.float()
        return torch.nn.functional.linear(inputs[0].float(), layer.weight.float(), bias)
