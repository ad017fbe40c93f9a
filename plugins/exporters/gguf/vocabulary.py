"""Describes a tokenizer to llama.cpp, which has its own code for each family of tokenizers."""

import json
import re
from collections.abc import Sequence
from typing import Any

import gguf
from gguf import TokenType
from transformers import AutoTokenizer

from headrace.errors import JobError
from headrace.models import Model

_GPT2 = "gpt-2"
_SENTENCEPIECE = "sentencepiece"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    (_GPT2,): _GPT2,
    ("single digits", _GPT2): "smollm",
    (rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}",): "llama-bpe",
    (rf"{_WORDS}|\p{{N}}|{_REST}",): "qwen2",
}
"""llama.cpp's name for each way of splitting a text into words."""


def load_tokenizer(model: Model) -> Any:
    return AutoTokenizer.from_pretrained(model.folder)


def find_tokenizer_type(tokenizer: Any) -> str:
    """Return `sentencepiece`, or the name of a byte-level tokenizer's splitting. Else raise `JobError`."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    if definition["model"]["type"] == "BPE" and definition["model"].get("byte_fallback"):
        return _SENTENCEPIECE
    splitter = definition["pre_tokenizer"] or {"type": "none"}
    steps = tuple(filter(None, map(_name_step, splitter.get("pretokenizers", [splitter]))))
    if definition["model"]["type"] != "BPE" or steps not in _SPLITS:
        raise JobError(
            "it knows the tokenizers of Llama 2 and 3, SmolLM, Qwen and GPT-2, and this model has another. "
            "Export with `copy`, and run llama.cpp's convert_hf_to_gguf.py on that."
        )
    return _SPLITS[steps]


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, size: int, stops: Sequence[str]) -> None:
    """Write the tokens, the special ids and the chat template. `size` is the number of embeddings."""
    tokenizer_type = find_tokenizer_type(tokenizer)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    tokens = [by_id.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
    types = [TokenType.NORMAL if token_id in by_id else TokenType.UNUSED for token_id in range(size)]
    for token_id, added in tokenizer.added_tokens_decoder.items():
        is_control = added.special or added.content in stops
        types[token_id] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED

    if tokenizer_type == _SENTENCEPIECE:
        # llama.cpp always merges the pair whose token has the highest score.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        types = [
            TokenType.BYTE if re.fullmatch("<0x..>", t) else y for t, y in zip(tokens, types, strict=True)
        ]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_prefixes_spaces(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(tokenizer_type)
        writer.add_token_merges([f"{left} {right}" for left, right in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_ids(writer, tokenizer, stops)
    if template := tokenizer.chat_template:
        named = isinstance(template, dict) and [{"name": k, "template": v} for k, v in template.items()]
        writer.add_chat_template(named or template)


def _name_step(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return _GPT2 if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "single digits"
    return str(step.get("pattern", {}).get("Regex", step["type"]))


def _prefixes_spaces(tokenizer: Any) -> bool:
    """Return whether a text gets a space before it. llama.cpp adds one after each special token, or never."""
    probe = f"{tokenizer.eos_token}a" if tokenizer.chat_template else "a"
    return bool(tokenizer.tokenize(probe)[-1] != "a")


def _add_special_ids(writer: gguf.GGUFWriter, tokenizer: Any, stops: Sequence[str]) -> None:
    for name in ("bos", "eos", "unk", "pad"):
        if (token_id := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(token_id)
    # llama.cpp stops at these two besides EOS, and at some well-known tokens such as <|im_end|>.
    others = [token for token in stops if token != tokenizer.eos_token]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(tokenizer.convert_tokens_to_ids(token))
    adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    if adds_bos and tokenizer.chat_template:  # a chat has only the BOS that its template writes
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        adds_bos = chat.startswith(tokenizer.bos_token)
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(False)
