"""Tokenizes texts as sentence-transformers does: with an instruction, a limit and special tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.models import Model
from headrace.plugins.language.sequences import ranges
from headrace.plugins.retrieval.records import Frame
from headrace.store import Store
from headrace.tokenizer.encoder import Encoded, load_encoder


class Text(NamedTuple):
    """A text that is ready for a model."""

    ids: NDArray[Any]
    prompt: str
    """The instruction before it, which some models leave out of their pooling."""
    content: str


class Tokenizer:
    def __init__(self, store: Store, recipe: Mapping[str, Any]) -> None:
        self.encoder = load_encoder(store, recipe["vocabulary"])
        self._fast, self._lower = bool(recipe["fast"]), recipe["lower_case"]
        self.prefix, self.suffix = self.encoder.vocabulary.prefix, self.encoder.vocabulary.suffix

    def plain(self, texts: Sequence[str], *, exact: bool) -> Encoded:
        return self.encoder.encode(
            [t.lower() for t in texts] if self._lower else texts, fast=self._fast and not exact
        )

    def framed(
        self, texts: Sequence[tuple[Frame, str]], limit: int, *, exact: bool
    ) -> tuple[Encoded, NDArray[np.bool_]]:
        """Also says which texts were cut."""
        inner = self.plain([f"{frame.before}{text}{frame.after}" for frame, text in texts], exact=exact)
        whole, room = np.diff(inner.offsets), limit - len(self.prefix) - len(self.suffix)
        kept = np.minimum(whole, room)
        # A model cannot embed no tokens at all, so such a text is one padding token.
        offsets = np.cumsum([0, *np.maximum(kept + limit - room, 1).tolist()], dtype=np.int64)
        ids = np.full(offsets[-1], self.encoder.vocabulary.pad, np.uint32)
        ids[ranges(offsets[:-1] + len(self.prefix), kept)] = inner.ids[ranges(inner.offsets[:-1], kept)]
        for place, token in enumerate(self.prefix):
            ids[offsets[:-1] + place] = token
        for place, token in enumerate(self.suffix, -len(self.suffix)):
            ids[offsets[1:] + place] = token
        return Encoded(ids, offsets, inner.suspect), whole > room


def own_configuration(model: Model) -> dict[str, Any]:
    """What a model's sentence-transformers files say about its input."""
    names = "tokenizer_config.json", "config_sentence_transformers.json", "sentence_bert_config.json"
    tokenizer, whole, module = map(model.json, names)
    prompts = whole.get("prompts") or {}
    default = prompts.get(whole.get("default_prompt_name"), "")
    return {
        "limit": module.get("max_seq_length") or tokenizer.get("model_max_length"),
        "lower_case": bool(module.get("do_lower_case")),
        "query": prompts.get("query") or default,
        "passage": next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), default),
    }
