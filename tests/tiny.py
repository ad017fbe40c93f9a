"""Tiny random models, with real tokenizers."""

import re
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import SMOL

_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_MARKER = re.compile(
    r"<\|[^|<>\s'\"]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|</?[a-zA-Z_]{1,30}>|\[/?[A-Za-z]+_?[A-Z_]+\]"
)


@cache
def smol_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def save_model(folder, architecture="llama", tokenizer=None, **settings):
    tokenizer = tokenizer or smol_tokenizer()
    if architecture == "gpt2":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes = _SIZES | {"num_key_value_heads": 2, "head_dim": 4, "max_position_embeddings": 32768}
    tokens = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(
        architecture,
        **{"vocab_size": len(tokenizer), "initializer_range": 0.2, **sizes, **tokens, **settings},
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_vision_model(folder):
    """SmolVLM's architecture, tokenizer and template, on images of 32 pixels."""
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    processor = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", **sizes)
    text = {"model_type": "llama", "vocab_size": len(processor.tokenizer), "max_position_embeddings": 32768}
    config = transformers.Idefics3Config(
        text_config=_SIZES | text | {"initializer_range": 0.2, "pad_token_id": None},
        vision_config=_SIZES | {"image_size": 32, "patch_size": 8},
        image_token_id=processor.image_token_id,
        pad_token_id=None,
        scale_factor=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_t5(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(tokenizer), **sizes)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@cache
def _word_pieces():
    return transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def save_encoder(folder, head="AutoModel", seed=0, **settings):
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**_SIZES | dropout | {"initializer_range": 0.2} | settings)
    torch.manual_seed(seed)
    getattr(transformers, head).from_config(config).save_pretrained(folder)
    _word_pieces().save_pretrained(folder)
    return folder


@cache
def _byte_pairs():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    text = "It is the user and the assistant. Please call a function with its name and arguments.\n\n" * 3
    trainer = trainers.BpeTrainer(
        vocab_size=320, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer.to_str()


def tokenizer_for(template, eos="<eos>"):
    """A small tokenizer that has the template, and its markers as special tokens."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_byte_pairs()),
        bos_token="<bos>",
        eos_token=eos,
        extra_special_tokens=sorted(set(_MARKER.findall(template))),
        chat_template=template,
    )


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def small_tokenizer():
    return tokenizer_for(CHATML, eos="<|im_end|>")
