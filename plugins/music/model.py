"""A decoder over the nine channels, which cross-attends to a frozen text encoder.

Importing this module lets `AutoModel.from_pretrained` load one, as `MusicModel.from_pretrained` does.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForTextEncoding,
    DynamicCache,
    GradientCheckpointingLayer,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.llama.modeling_llama import (
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
    apply_rotary_pos_emb,
)

from headrace.plugins.music import vocabulary
from headrace.plugins.music.settings import MODEL_TYPE
from headrace.store.versions import check_format


class MusicConfig(PreTrainedConfig):
    model_type = MODEL_TYPE

    def __init__(
        self,
        text_encoder: dict[str, Any] | None = None,
        layers: int = 4,
        width: int = 256,
        heads: int = 4,
        dropout: float = 0.1,
        seq_len: int = 1024,
        description_len: int = 128,
        format: int = vocabulary.VERSION,
        **others: Any,
    ) -> None:
        self.text_encoder = text_encoder or {"model_type": "t5"}
        self.layers, self.width, self.heads, self.dropout = layers, width, heads, dropout
        self.seq_len, self.description_len, self.format = seq_len, description_len, format
        super().__init__(**others)


class _Attention(nn.Module):
    """Each sample attends to its own keys alone."""

    def __init__(self, width: int, source_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.output = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(source_width, 2 * width, bias=False)

    def project(self, states: Tensor, source: Tensor) -> list[Tensor]:
        """The query, key and value, each [1, heads, tokens, head width]."""
        each = self.query(states), *self.key_value(source).chunk(2, -1)
        return [values.unflatten(1, (self.heads, -1)).transpose(0, 1)[None] for values in each]

    def forward(
        self, projected: Sequence[Tensor], lengths: list[int], key_lengths: list[int], causal: bool
    ) -> Tensor:
        pieces = (
            each.split(sizes, 2)
            for each, sizes in zip(projected, (lengths, key_lengths, key_lengths), strict=True)
        )
        attended = [
            scaled_dot_product_attention(q, k.to(v.dtype), v, is_causal=causal)
            for q, k, v in zip(*pieces, strict=True)
        ]
        output: Tensor = self.output(torch.cat(attended, 2)[0].transpose(0, 1).flatten(1))
        return output


class _Layer(GradientCheckpointingLayer):
    def __init__(self, config: MusicConfig, shape: LlamaConfig, number: int) -> None:
        super().__init__()
        self.number, self.dropout = number, nn.Dropout(config.dropout)
        self.own, self.cross = (_Attention(config.width, config.width, config.heads) for _ in range(2))
        self.norms = nn.ModuleList(LlamaRMSNorm(config.width) for _ in range(3))
        self.mlp = LlamaMLP(shape)

    def forward(
        self,
        states: Tensor,
        text: Tensor,
        rotation: tuple[Tensor, Tensor],
        lengths: list[int],
        text_lengths: list[int],
        past: DynamicCache | None,
    ) -> Tensor:
        normed = self.norms[0](states)
        query, key, value = self.own.project(normed, normed)
        query, key = apply_rotary_pos_emb(query, key, *rotation)
        key_lengths = lengths
        if past is not None:
            key, value = past.update(key, value, self.number)
            key_lengths = [key.shape[2]]
        states = states + self.dropout(
            self.own([query, key, value], lengths, key_lengths, key_lengths == lengths)
        )
        states = states + self.dropout(
            self.cross(self.cross.project(self.norms[1](states), text), lengths, text_lengths, False)
        )
        output: Tensor = states + self.dropout(self.mlp(self.norms[2](states)))
        return output


class MusicModel(PreTrainedModel):
    config_class = MusicConfig
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["_Layer"]  # type: ignore[misc]

    def __init__(self, config: MusicConfig) -> None:
        super().__init__(config)
        check_format("The model's music vocabulary", config.format, vocabulary.VERSION)
        text = AutoConfig.for_model(**config.text_encoder)
        shape = LlamaConfig(
            hidden_size=config.width, intermediate_size=3 * config.width, num_attention_heads=config.heads
        )
        self.text_encoder = AutoModelForTextEncoding.from_config(text)
        self.text_input = nn.Sequential(
            nn.LayerNorm(text.hidden_size), nn.Linear(text.hidden_size, config.width)
        )
        self.embeddings = nn.Embedding(sum(vocabulary.CHANNELS.values()), config.width)
        self.rotary = LlamaRotaryEmbedding(shape)
        self.layers = nn.ModuleList(_Layer(config, shape, number) for number in range(config.layers))
        self.norm, self.head = (
            LlamaRMSNorm(config.width),
            nn.Linear(config.width, vocabulary.SIZE, bias=False),
        )
        self.post_init()  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def describe(self, description_ids: Sequence[int]) -> Tensor:
        """[tokens, width of the text encoder]"""
        ids = torch.tensor([description_ids], device=self.device)
        states: Tensor = self.text_encoder.eval()(input_ids=ids).last_hidden_state[0]
        return states

    def forward(
        self,
        channels: Tensor,
        lengths: list[int],
        descriptions: Sequence[Tensor],
        past: DynamicCache | None = None,
    ) -> Tensor:
        """The logits of each next event, for samples that lie end to end in `channels`, [tokens, 9].

        `descriptions` has what `describe` gave for each sample. With `past`, which holds one sample, the
        first call takes any number of tokens and each later call one.
        """
        firsts = torch.tensor([0, *accumulate(vocabulary.CHANNELS.values())][:-1], device=channels.device)
        states = self.embeddings(channels + firsts).sum(1)
        positions = torch.cat([torch.arange(length) for length in lengths]) + (
            0 if past is None else past.get_seq_length()
        )
        rotation = self.rotary(states, positions[None].to(channels.device))
        text, text_lengths = self.text_input(torch.cat(list(descriptions))), list(map(len, descriptions))
        for layer in self.layers:
            states = layer(states, text, rotation, lengths, text_lengths, past)
        logits: Tensor = self.head(self.norm(states))
        return logits


AutoConfig.register(MODEL_TYPE, MusicConfig, exist_ok=True)
AutoModel.register(MusicConfig, MusicModel, exist_ok=True)
