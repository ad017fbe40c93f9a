"""The music model: a transformer decoder over event tokens that cross-attends to a frozen text encoder.

Importing this module registers the model with `transformers`, so that `AutoModel.from_pretrained` loads it.
The attribute names of the modules are the keys of saved weights, and must not change.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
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

from headrace.causal.sample_attention import Bounds, SampleAttention, to_autocast_dtype
from headrace.plugins.music import vocabulary
from headrace.plugins.music.settings import MODEL_TYPE
from headrace.plugins.music.vocabulary import CHANNEL_SIZES, VOCAB_SIZE
from headrace.store.versions import check_format


class MusicConfig(PreTrainedConfig):
    """The configuration of a `MusicModel`, which is saved as its `config.json`."""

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
        has_tempo_changes: bool = False,
        **kwargs: Any,
    ) -> None:
        self.text_encoder = text_encoder or {"model_type": "t5"}
        """The text encoder's configuration, as a dict."""
        self.layers = layers
        """The number of decoder layers."""
        self.width = width
        """The decoder's hidden size."""
        self.heads = heads
        """The number of heads in each self-attention and cross-attention."""
        self.dropout = dropout
        """The dropout probability on each residual branch."""
        self.seq_len = seq_len
        """The most event tokens in a training sample, which is also the context length of generation."""
        self.description_len = description_len
        """The number of tokens that a description is truncated to."""
        self.format = format
        """The version of the event vocabulary that the model was trained on."""
        self.has_tempo_changes = has_tempo_changes
        """Whether it may change the tempo within a piece. A model of release 0.1.0 never saw that."""
        super().__init__(**kwargs)


class _Attention(nn.Module):
    """Multi-head attention over packed samples, in which each sample attends only to its own keys."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, 2 * width, bias=False)

    def project(self, query_states: Tensor, key_value_states: Tensor) -> list[Tensor]:
        """Return the query, key and value, each `[1, heads, tokens, head_dim]`."""
        projections = self.query(query_states), *self.key_value(key_value_states).chunk(2, -1)
        return [projection.unflatten(1, (self.heads, -1)).transpose(0, 1)[None] for projection in projections]

    def forward(self, qkv: Sequence[Tensor], attention: SampleAttention) -> Tensor:
        """Attend within each sample, given the results of `project`. Return `[query tokens, width]`."""
        output: Tensor = self.output(attention(*to_autocast_dtype(*qkv))[0].flatten(1))
        return output


class _DecoderLayer(GradientCheckpointingLayer):
    """A pre-norm block: causal self-attention with RoPE, cross-attention to the text, and a gated MLP."""

    def __init__(self, config: MusicConfig, llama_config: LlamaConfig, layer_index: int) -> None:
        super().__init__()
        self.number = layer_index
        self.dropout = nn.Dropout(config.dropout)
        self.own = _Attention(config.width, config.heads)  # self-attention
        self.cross = _Attention(config.width, config.heads)
        self.norms = nn.ModuleList(LlamaRMSNorm(config.width) for _ in range(3))
        self.mlp = LlamaMLP(llama_config)

    def forward(
        self,
        hidden_states: Tensor,  # [tokens, width]
        text_states: Tensor,  # [description tokens, width]
        position_embeddings: tuple[Tensor, Tensor],
        bounds: Bounds,
        text_bounds: Bounds,
        kv_cache: DynamicCache | None,
    ) -> Tensor:
        normed = self.norms[0](hidden_states)
        query, key, value = self.own.project(normed, normed)
        query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        key_bounds = bounds
        if kv_cache is not None:
            key, value = kv_cache.update(key, value, self.number)
            key_bounds = Bounds([key.shape[2]], key.device)
        is_causal = key_bounds == bounds  # one new token after cached ones attends to all keys
        attention = SampleAttention(bounds, key_bounds, is_causal)
        hidden_states = hidden_states + self.dropout(self.own([query, key, value], attention))

        qkv = self.cross.project(self.norms[1](hidden_states), text_states)
        hidden_states = hidden_states + self.dropout(
            self.cross(qkv, SampleAttention(bounds, text_bounds, False))
        )

        output: Tensor = hidden_states + self.dropout(self.mlp(self.norms[2](hidden_states)))
        return output


class MusicModel(PreTrainedModel):
    """A decoder that predicts the next MIDI event from the earlier events and a text description.

    The input at each position is the sum of the embeddings of nine channels: the event token, and eight that
    follow from the tokens so far (see `vocabulary.CHANNEL_SIZES`). Only the event token is predicted. Every
    layer cross-attends to the description, as the frozen `text_encoder` encodes it.

    The folder of a trained model holds the decoder, the text encoder and its tokenizer:

        model = MusicModel.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        description = model.describe(tokenizer("A slow air.")["input_ids"])
        logits = model(channels, [len(channels)], [description])  # channels: [tokens, 9]

    `from_pretrained` is the stable part of this class. It raises `JobError` for a model that was trained on
    another version of the vocabulary. The `generate` of `transformers` does not apply, because each sampled
    token needs its channels: use `headrace generate`.
    """

    config_class = MusicConfig
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["_DecoderLayer"]  # type: ignore[misc]

    def __init__(self, config: MusicConfig) -> None:
        super().__init__(config)
        check_format("The model's music vocabulary", config.format, vocabulary.VERSION)
        text_config = AutoConfig.for_model(**config.text_encoder)
        # This only sizes the MLP and the rotary embedding, which are Llama's.
        llama_config = LlamaConfig(
            hidden_size=config.width, intermediate_size=3 * config.width, num_attention_heads=config.heads
        )
        self.text_encoder = AutoModelForTextEncoding.from_config(text_config)
        self.text_input = nn.Sequential(
            nn.LayerNorm(text_config.hidden_size), nn.Linear(text_config.hidden_size, config.width)
        )
        # All channels' tables in one.
        self.embeddings = nn.Embedding(sum(CHANNEL_SIZES.values()), config.width)
        self.rotary = LlamaRotaryEmbedding(llama_config)
        self.layers = nn.ModuleList(
            _DecoderLayer(config, llama_config, index) for index in range(config.layers)
        )
        self.norm = LlamaRMSNorm(config.width)
        self.head = nn.Linear(config.width, VOCAB_SIZE, bias=False)
        self.post_init()  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def describe(self, description_ids: Sequence[int]) -> Tensor:
        """Encode the token ids of one description, and return `[description tokens, encoder's hidden size]`.

        There must be at least one id. The text encoder runs in eval mode, and without gradients.
        """
        input_ids = torch.tensor([description_ids], device=self.device)
        hidden_states: Tensor = self.text_encoder.eval()(input_ids=input_ids).last_hidden_state[0]
        return hidden_states

    def forward(
        self,
        channels: Tensor,
        lengths: list[int],
        descriptions: Sequence[Tensor],
        past: DynamicCache | None = None,
    ) -> Tensor:
        """Return the logits of the event after each position, shape `[tokens, VOCAB_SIZE]`.

        `channels` is `[tokens, 9]`, and holds samples end to end without padding: for a row of a batch, it is
        `batch["channels"][row, : sum(lengths)]`. For each sample, `lengths` has its number of tokens, and
        `descriptions` the result of `describe`. A sample attends only to its own past and description.

        `past` is a key-value cache for a single sample, and is updated in place. The first call with it takes
        any number of tokens, and each later call exactly one.
        """
        table_offsets = torch.tensor([0, *accumulate(CHANNEL_SIZES.values())][:-1], device=channels.device)
        hidden_states = self.embeddings(channels + table_offsets).sum(1)
        num_cached = 0 if past is None else past.get_seq_length()
        position_ids = torch.cat([torch.arange(length) for length in lengths]) + num_cached
        position_embeddings = self.rotary(hidden_states, position_ids[None].to(channels.device))
        text_states = self.text_input(torch.cat(list(descriptions)))
        bounds = Bounds(lengths, channels.device)
        text_bounds = Bounds([len(description) for description in descriptions], channels.device)
        for layer in self.layers:
            hidden_states = layer(hidden_states, text_states, position_embeddings, bounds, text_bounds, past)
        logits: Tensor = self.head(self.norm(hidden_states))
        return logits


AutoConfig.register(MODEL_TYPE, MusicConfig, exist_ok=True)
AutoModel.register(MusicConfig, MusicModel, exist_ok=True)
