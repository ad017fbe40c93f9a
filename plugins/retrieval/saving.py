"""Rewrites a saved embedder's module files in the form that all versions of sentence-transformers read.

Version 6 names its modules and keys anew, and earlier versions and servers fail on those. A module that only
version 6 has, or that uses one of its new keys, is left as it is.
"""

import json
from pathlib import Path
from typing import Any

from headrace.models.saving import Json, write_json

# In the order in which earlier versions join several poolings.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_PLAIN_HEAD = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


def write_portable_modules(folder: Path, max_length: int, *, needs_lower_case: bool) -> None:
    """Rewrite modules.json and each module's configuration. The length limit moves out of the tokenizer."""
    modules: Any = json.loads((folder / "modules.json").read_bytes())
    for module in (each for each in modules if each["type"].startswith("sentence_transformers.")):
        name = module["type"].rpartition(".")[2]
        path = (
            folder
            / module["path"]
            / ("sentence_bert_config.json" if name == "Transformer" else "config.json")
        )
        config = json.loads(path.read_bytes()) if path.exists() else {}
        if name == "Transformer":
            # Without these keys, version 6 would wrap each text in the tokenizer's chat template.
            is_plain = not (folder / "chat_template.jinja").exists()
            config = _without(config, _PLAIN_TRANSFORMER) if is_plain else config
            config |= {"max_seq_length": max_length, "do_lower_case": needs_lower_case}
        elif name == "Pooling":
            config = _to_pooling_flags(config)
        elif name in ("Dense", "Normalize"):
            config = _without(config, _PLAIN_HEAD)
        else:
            continue
        write_json(path, config)
        module["type"] = f"sentence_transformers.models.{name}"
    write_json(folder / "modules.json", modules)


def _without(config: Json, defaults: Json) -> Json:
    return {key: value for key, value in config.items() if key not in defaults or defaults[key] != value}


def _to_pooling_flags(config: Json) -> Json:
    modes = [config["pooling_mode"]] if isinstance(config["pooling_mode"], str) else config["pooling_mode"]
    if modes != [mode for mode in _POOLING_FLAGS if mode in modes]:
        return config
    return {
        "word_embedding_dimension": config["embedding_dimension"],
        **{flag: mode in modes for mode, flag in _POOLING_FLAGS.items()},
        "include_prompt": config["include_prompt"],
    }
