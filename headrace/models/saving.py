"""Makes a trained model's folder like its base model's, so that it loads wherever that does.

`transformers` 5 writes files that version 4 refuses or misreads: it moves `rope_theta`, for one, and version
4 then takes its default without a word. The base model's own files are known to work, so they are kept.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoConfig

from headrace.models.lora import merge_lora
from headrace.models.resolve import Model
from headrace.models.saved_precision import SavedPrecision
from headrace.settings.job import Training

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"),
)

Json = dict[str, Any]


def finish_weights(
    model: nn.Module,
    peft_model: Any,
    load: Callable[[Model], nn.Module],
    training: Training,
    start: Model,
    base: Model,
    folder: Path,
    *,
    adds_layer: bool = False,
) -> None:
    """Merge any adapter, and convert `model` in place to the precision to save it in.

    `peft_model` is what `apply_lora` returned. `load` maps a model's weights: those of `start`, which
    training began with, or of `base`. With `adds_layer`, the saved model gets one that no adapter has.
    """
    precision = SavedPrecision(training, base)
    if training.lora:
        merge_lora(peft_model, folder, precision.add_update)
    elif precision.needs_updates:
        precision.add_model(load(start), model)
    if start.folder != base.folder:
        precision.add_earlier_runs(start, lambda: load(base), model)
    is_whole = bool(training.lora) and start.folder == base.folder and not adds_layer
    precision.convert(model, folder, has_whole_adapter=is_whole)


def restore_tokenizer_files(base: Model, folder: Path) -> None:
    """Replace the tokenizer's files in `folder` by the base model's. A saved chat template stays."""
    for path in (path for pattern in _TOKENIZER_FILES for path in base.folder.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    config, template = base.read_json("tokenizer_config.json"), folder / "chat_template.jinja"
    if config and template.exists() and not (folder / "additional_chat_templates").exists():
        # Older servers and converters look only here.
        write_json(folder / "tokenizer_config.json", config | {"chat_template": template.read_text("utf-8")})


def restore_config(base: Model, folder: Path, *, trust_remote_code: bool = False) -> None:
    """Replace config.json in `folder` by the base model's, with the changes that training has made."""
    path = folder / "config.json"
    saved = json.loads(path.read_bytes())
    if saved.get("model_type") == base.config.get("model_type"):
        unchanged = AutoConfig.from_pretrained(base.folder, trust_remote_code=trust_remote_code)
        write_json(path, _apply_changes(base.config, json.loads(unchanged.to_json_string()), saved))


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _apply_changes(original: Json, before: Json, after: Json) -> Json:
    """Return `original` with the differences between the other two, which are in today's spelling."""
    result = {key: value for key, value in original.items() if key in after or key not in before}
    for key, value in after.items():
        if all(isinstance(each.get(key), dict) for each in (original, before, after)):
            result[key] = _apply_changes(original[key], before[key], value)
        elif key not in before or before[key] != value:
            result[key] = value
    if "dtype" in after:  # the original may misstate it
        result |= dict.fromkeys(("dtype", "torch_dtype"), after["dtype"])
    return result
