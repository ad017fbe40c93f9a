"""The lengths beyond which a model treats a sequence otherwise, and which a short probe cannot meet."""

import sys
from dataclasses import dataclass
from typing import Any, Self

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")


@dataclass(frozen=True)
class Limits:
    """What a model's configuration says of packing. Each number is `sys.maxsize` if there is no limit."""

    sample_tokens: int
    """A longer sample changes the rotary frequencies of its whole pass, as with Phi's longrope."""
    pass_tokens: int
    """In a longer pass, tokens are scaled by their place in it and not by their position, as in Llama 4."""
    windows: dict[str, int]
    """How far back a token attends, by the name of the setting."""

    @classmethod
    def of(cls, model: Any) -> Self:
        config = model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        switches = []
        for each in (rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))):
            if each.get("rope_type") == "longrope":
                switches.append(each["original_max_position_embeddings"])
            elif each.get("rope_type") == "dynamic":
                switches.append(config.max_position_embeddings)
        pass_tokens = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", 0) else sys.maxsize
        sizes = {name: getattr(config, name, None) for name in _WINDOW_SETTINGS}
        windows = {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}
        return cls(min([pass_tokens, *switches]), pass_tokens, windows)
