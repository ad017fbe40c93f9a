"""Loads a model's tokenizer with `transformers` and puts it in the store. The result is cached by content."""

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
from headrace.tokenizer.token_bytes import map_ids_to_bytes
from headrace.tokenizer.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_CACHE_VERSION = 1


class TokenizerRef(Struct, frozen=True):
    """What a recipe holds about a tokenizer."""

    vocabulary: str
    """The digest of the stored `Vocabulary`."""
    fast: str | None
    """The name and version of the fast library, or None if it is turned off or gives other ids."""


class _CacheEntry(Struct):
    """The cached result of loading a tokenizer."""

    files: list[str]
    """The digests of the objects that must still be in the store for the entry to be valid."""
    vocabulary: str
    fast_agrees: bool


def resolve_tokenizer(model: Model, store: Store, *, fast: bool) -> TokenizerRef:
    """Store the model's tokenizer, and return a reference to it. `fast` allows the fast library.

    `transformers` is imported only if the model's files or the libraries' versions are new to this store.
    """
    libraries = {name: version(name) for name in ("transformers", "tokenizers", FAST_LIBRARY)}
    key = digest_value("tokenizer", _CACHE_VERSION, model.metadata_digest(), libraries)
    entry = store.cache_get(key, _CacheEntry)
    if entry is None or not all(map(store.has, entry.files)):
        vocabulary = _build_vocabulary(model, store)
        vocabulary_digest = store.put_value(vocabulary)
        files = [vocabulary_digest, vocabulary.definition, vocabulary.widths]
        entry = _CacheEntry(files, vocabulary_digest, fast_library_agrees(store, vocabulary))
        store.cache_put(key, entry)
    if fast and not entry.fast_agrees:
        log.info("%s cannot reproduce the ids of %s, so `tokenizers` is used.", FAST_LIBRARY, model.name)
    library = f"{FAST_LIBRARY} {libraries[FAST_LIBRARY]}"
    return TokenizerRef(entry.vocabulary, library if fast and entry.fast_agrees else None)


def _build_vocabulary(model: Model, store: Store) -> Vocabulary:
    """Load the tokenizer with `transformers`, store its definition, and collect what the kinds need."""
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

    generation_config = model.read_json("generation_config.json")
    declared_eos = generation_config.get("eos_token_id", model.text_config.get("eos_token_id"))
    stop_ids = {tokenizer.eos_token_id, *(declared_eos if isinstance(declared_eos, list) else [declared_eos])}
    stops = sorted(token for token, token_id in added.items() if token_id in stop_ids)
    special = {token["content"] for token in definition["added_tokens"] if token["special"]}

    # Encode one letter, to see which special tokens the tokenizer puts before and after a text.
    probe = tokenizer("a", return_special_tokens_mask=True)
    text_positions = [
        index for index, is_special in enumerate(probe["special_tokens_mask"]) if not is_special
    ] or [0]
    templates = tokenizer.chat_template or model.read_json("chat_template.json").get("chat_template") or {}
    pad_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return Vocabulary(
        definition=store.put(json.dumps(definition).encode()),
        widths=store.put(_pack_token_lengths(definition, tokens, added)),
        added=added,
        reserved=sorted(special.union(stops)),
        stops=stops,
        special_tokens_map={
            name: token
            for name, token in sorted(tokenizer.special_tokens_map.items())
            if isinstance(token, str)
        },
        prefix=probe["input_ids"][: text_positions[0]],
        suffix=probe["input_ids"][text_positions[-1] + 1 :],
        eos=tokenizer.eos_token_id,
        pad=next(token_id for token_id in pad_ids if token_id is not None),
        templates=templates if isinstance(templates, dict) else {"default": templates},
        context=model.context_length,
    )


def _pack_token_lengths(definition: dict[str, Any], tokens: dict[str, int], added: dict[str, int]) -> bytes:
    """Return each token's length in bytes, as uint16 by id.

    The lengths may be wrong for an unusual tokenizer, so the encoder checks their sum against every text.
    """
    widths = np.zeros(max(tokens.values()) + 1, "<u2")
    for token_id, token_bytes in map_ids_to_bytes(definition, tokens, added).items():
        widths[token_id] = len(token_bytes)
    return widths.tobytes()
