"""Models with random weights in the shapes of real ones. They need no download: a token is a byte."""

import json
import random
import string
from pathlib import Path
from typing import Any

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size", "tie_word_embeddings"),
)
SHAPES = {
    name: dict(zip(_KEYS, values, strict=True))
    for name, values in {
        "tiny": (2, 128, 256, 2, 1, 272, False),
        "135M": (30, 576, 1536, 9, 3, 49152, True),  # SmolLM2
        "0.5B": (24, 896, 4864, 14, 2, 151936, True),  # Qwen 2.5
        "1.1B": (22, 2048, 5632, 32, 4, 32000, False),  # TinyLlama
        "1B": (16, 2048, 8192, 32, 8, 128256, True),  # Llama 3.2
        "3B": (28, 3072, 8192, 24, 8, 128256, True),  # Llama 3.2
        "8B": (32, 4096, 14336, 32, 8, 128256, False),  # Llama 3.1
    }.items()
}


def save_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokens = {"eos_token": "<|im_end|>", "pad_token": "<|pad|>", "extra_special_tokens": ["<|im_start|>"]}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML, **tokens).save_pretrained(
        folder
    )


def save_model(
    folder: Path, shape: str, architecture: str = "llama", device: str = "cpu", **keys: Any
) -> Path:
    """Save a causal language model in bf16, as models are published."""
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    tokens = {
        "bos_token_id": None,
        "eos_token_id": 256,
        "pad_token_id": None,
        "max_position_embeddings": 32768,
    }
    config = transformers.AutoConfig.for_model(architecture, **SHAPES[shape] | tokens | keys)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).tie_weights()
    for weight in model.parameters():  # `transformers` takes minutes to initialize billions of them on a CPU
        weight.data.uniform_(-1, 1).mul_(
            config.initializer_range * 3**0.5
        ) if weight.ndim > 1 else weight.data.fill_(1)
    model.save_pretrained(folder, max_shard_size="4GB")
    save_tokenizer(folder)
    return folder


def random_text(length: int, seed: object) -> str:
    return "".join(random.Random(str(seed)).choices(string.ascii_lowercase + " " * 5, k=length)).replace(
        "  ", " x"
    )


def write_full_rows(path: Path, count: int, seq_len: int, split: str = "train") -> None:
    """Write documents that each fill a row."""
    texts = (f"x{random_text(seq_len - 3, (split, number))}x" for number in range(count))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
