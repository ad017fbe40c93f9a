"""Tokenizes texts as sentence-transformers does: with an instruction, truncation and special tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.models import Model
from headrace.plugins.language.sequences import concat_ranges
from headrace.plugins.retrieval.records import Frame
from headrace.store import Store
from headrace.tokenizer.encoder import Encoded, load_encoder

Role = Literal["query", "passage"]
"""Which of a model's two prompts a text takes."""


TOKENIZER_PROBE = "What does the Miller's wheel turn, in 1850?"
"""A text on which a model's own tokenizer must agree with that of the shards."""


class TokenizedText(NamedTuple):
    """A query, passage or answer that is ready for an embedder."""

    ids: NDArray[Any]
    """`[tokens]`, with the instruction and the special tokens, and without padding."""
    prompt: str
    """The instruction before the text, which some models leave out of their pooling."""
    content: str
    """The text without its instruction."""


class Tokenizer:
    """The job's tokenizer, loaded from the recipe. It needs neither torch nor the model."""

    def __init__(self, store: Store, recipe: Mapping[str, Any]) -> None:
        self.encoder = load_encoder(store, recipe["vocabulary"])
        self._is_fast = bool(recipe["fast"])
        self._needs_lower_case = recipe["lower_case"]
        # The ids of the special tokens around every text, such as [CLS] and [SEP].
        self.prefix = self.encoder.vocabulary.prefix
        self.suffix = self.encoder.vocabulary.suffix

    def encode_plain(self, texts: Sequence[str], *, exact: bool) -> Encoded:
        """Encode texts without special tokens or truncation. `exact` rules out the fast tokenizer."""
        if self._needs_lower_case:
            texts = [text.lower() for text in texts]
        return self.encoder.encode(texts, fast=self._is_fast and not exact)

    def encode(
        self, texts: Sequence[tuple[Frame, str]], max_length: int, *, exact: bool
    ) -> tuple[Encoded, NDArray[np.bool_]]:
        """Encode each text in its frame, and return the ids and whether each text was truncated.

        `max_length` includes the special tokens, which truncation never removes.
        """
        plain = self.encode_plain(
            [f"{frame.before}{text}{frame.after}" for frame, text in texts], exact=exact
        )
        num_special = len(self.prefix) + len(self.suffix)
        full_lengths = np.diff(plain.offsets)
        lengths = np.minimum(full_lengths, max_length - num_special)
        # A model cannot embed an empty sequence, so a text without any token becomes one padding token.
        offsets = np.cumsum([0, *np.maximum(lengths + num_special, 1).tolist()], dtype=np.int64)
        ids = np.full(offsets[-1], self.encoder.vocabulary.pad, np.uint32)
        ids[concat_ranges(offsets[:-1] + len(self.prefix), lengths)] = plain.ids[
            concat_ranges(plain.offsets[:-1], lengths)
        ]
        for position, token in enumerate(self.prefix):
            ids[offsets[:-1] + position] = token
        for position, token in enumerate(self.suffix, -len(self.suffix)):
            ids[offsets[1:] + position] = token
        return Encoded(ids, offsets, plain.has_mismatch), full_lengths > lengths


def select_tokenizer_keys(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a recipe that decide a passage's ids, so that no other is in a cache key."""
    return {key: recipe[key] for key in ("vocabulary", "fast", "lower_case", "seq_len")}


@dataclass(frozen=True)
class InputConfig:
    """What a model's configuration files say about its input."""

    max_length: int | None
    needs_lower_case: bool
    prompts: dict[Role, str]
    """The model's default instructions. One that it lacks is the empty string."""


def read_input_config(model: Model) -> InputConfig:
    """Read a model's input settings from its sentence-transformers files, without loading it."""
    tokenizer_config = model.read_json("tokenizer_config.json")
    model_config = model.read_json("config_sentence_transformers.json")
    transformer_config = model.read_json("sentence_bert_config.json")
    prompts = model_config.get("prompts") or {}
    default = prompts.get(model_config.get("default_prompt_name"), "")
    return InputConfig(
        max_length=transformer_config.get("max_seq_length") or tokenizer_config.get("model_max_length"),
        needs_lower_case=bool(transformer_config.get("do_lower_case")),
        prompts={
            "query": prompts.get("query") or default,
            "passage": prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or default,
        },
    )
