"""Loads a model's tokenizer with `transformers`, once for each content, and puts it in the store."""

import json
import logging
from importlib.metadata import version
from typing import Any

import numpy as np
from msgspec import Struct

from headrace.errors import JobError
from headrace.models import Model
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.tokenizer.encoder import FAST_LIBRARY, fast_library_agrees
from headrace.tokenizer.token_bytes import spell
from headrace.tokenizer.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_VERSION = 1


class TokenizerRef(Struct, frozen=True):
    """A tokenizer in a recipe."""

    vocabulary: str
    fast: str | None
    """The name and version of the fast library, or None where it is off or gives other ids."""


class _Resolved(Struct):
    files: list[str]
    vocabulary: str
    fast_agrees: bool


def resolve_tokenizer(model: Model, store: Store, *, fast: bool) -> TokenizerRef:
    libraries = {name: version(name) for name in ("transformers", "tokenizers", FAST_LIBRARY)}
    key = digest_value("tokenizer", _VERSION, model.description_digest(), libraries)
    resolved = store.cache_get(key, _Resolved)
    if resolved is None or not all(store.has(name) for name in resolved.files):
        vocabulary = _describe(model, store)
        name = store.put_value(vocabulary)
        files = [name, vocabulary.definition, vocabulary.widths]
        resolved = _Resolved(files, name, fast_library_agrees(store, vocabulary))
        store.cache_put(key, resolved)
    if fast and not resolved.fast_agrees:
        log.info("%s cannot reproduce the ids of %s, so `tokenizers` is used.", FAST_LIBRARY, model.name)
    library = f"{FAST_LIBRARY} {libraries[FAST_LIBRARY]}"
    return TokenizerRef(resolved.vocabulary, library if fast and resolved.fast_agrees else None)


def _describe(model: Model, store: Store) -> Vocabulary:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise JobError(f"model: cannot load a `tokenizers` tokenizer from {model.name}: {cause}") from None
    tokens: dict[str, int] = tokenizer.get_vocab()
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    if len(tokens) <= len(added) + 1:  # without its files, `transformers` makes an empty tokenizer
        raise JobError(f"model: {model.name} has no tokenizer files.")
    definition.update(post_processor=None, truncation=None, padding=None)

    config, generation = model.config, model.json("generation_config.json")
    config = {**config, **(config.get("text_config") or {})}
    declared = generation.get("eos_token_id", config.get("eos_token_id"))
    stop_ids = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    stops = sorted(token for token, number in added.items() if number in stop_ids)
    special = {token["content"] for token in definition["added_tokens"] if token["special"]}

    probe = tokenizer("a", return_special_tokens_mask=True)
    inner = [place for place, mark in enumerate(probe["special_tokens_mask"]) if not mark] or [0]
    templates = tokenizer.chat_template or model.json("chat_template.json").get("chat_template") or {}
    pads = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return Vocabulary(
        definition=store.put(json.dumps(definition).encode()),
        widths=store.put(_widths(definition, tokens, added)),
        added=added,
        reserved=sorted(special.union(stops)),
        stops=stops,
        named={k: v for k, v in sorted(tokenizer.special_tokens_map.items()) if isinstance(v, str)},
        prefix=probe["input_ids"][: inner[0]],
        suffix=probe["input_ids"][inner[-1] + 1 :],
        eos=tokenizer.eos_token_id,
        pad=next(number for number in pads if number is not None),
        templates=templates if isinstance(templates, dict) else {"default": templates},
        context=model.context,
    )


def _widths(definition: dict[str, Any], tokens: dict[str, int], added: dict[str, int]) -> bytes:
    """How many bytes of text each token stands for. The encoder checks these against every text."""
    widths = np.zeros(max(tokens.values()) + 1, "<u2")
    for number, spelling in spell(definition, tokens, added).items():
        widths[number] = len(spelling)
    return widths.tobytes()
