"""Loads a language model to fit the prepared data, and saves the files that go with its weights."""

import copy
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from headrace.errors import JobError, TokenizerMismatchError
from headrace.models.correction import CALIBRATION_TEXT, correct_quantization
from headrace.models.lifetime import release_memory
from headrace.models.loading import load_model
from headrace.models.quantization import is_stored_in_4_bits
from headrace.models.saving import finish_weights, restore_config, restore_tokenizer_files
from headrace.plugin.learner import Setup
from headrace.plugins.images.processor import Processor
from headrace.tokenizer.resolve import resolve_tokenizer
from headrace.tokenizer.vocabulary import Vocabulary, load_vocabulary

log = logging.getLogger(__name__)


def load_language_model(setup: Setup) -> tuple[Any, Processor | None]:
    """Return the `transformers` model of `setup`, and its image processor if the data was prepared with one.

    The model has an embedding for each added token of the tokenizer, and a generation config that saves.
    """
    recipes = setup.manifest.recipes
    check_tokenizer(setup, recipes[setup.manifest.kind]["vocabulary"])
    processor_recipe = next(filter(None, (recipe.get("processor") for recipe in recipes.values())), None)
    processor = _load_processor(setup, processor_recipe) if processor_recipe else None
    auto_class = AutoModelForImageTextToText if processor_recipe else AutoModelForCausalLM
    model = load_model(auto_class, setup.model, setup.load_options)
    if setup.training.quantize and setup.purpose == "train" and not is_stored_in_4_bits(setup.model):
        original = load_model(auto_class, setup.model, replace(setup.load_options, purpose="save"))
        tokenizer: Any = AutoTokenizer.from_pretrained(setup.model.folder)
        ids = tokenizer(CALIBRATION_TEXT, return_tensors="pt").input_ids[0, : setup.model.context_length]
        correct_quantization(model, original, ids.to(setup.device))
        del original
        release_memory()
    _resize_embeddings(model, setup)
    _repair_generation_config(model)
    return model, processor


def _load_processor(setup: Setup, recipe: dict[str, Any]) -> Processor:
    """Load the processor that the data was prepared with. A trained model's has its own job's options."""
    is_unchanged = setup.model.metadata_digest() == recipe["files"]
    return Processor(setup.model if is_unchanged else setup.base_model, recipe)


def disable_dropout(model: Any) -> None:
    """Make training passes deterministic, for a loss that compares their logprobs with other passes'."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def check_tokenizer(setup: Setup, vocabulary: str) -> None:
    """Raise `TokenizerMismatchError` unless the model's tokenizer matches the vocabulary with this digest.

    `evaluate --model` can name a model for which the ids in the shards mean something else.
    """
    model_digest = resolve_tokenizer(setup.model, setup.store, fast=False).vocabulary
    actual = load_vocabulary(setup.store, model_digest)
    expected = load_vocabulary(setup.store, vocabulary)
    if (actual.widths, actual.added) != (expected.widths, expected.added):
        raise TokenizerMismatchError(
            f"{setup.model.name} has another tokenizer than the data was prepared with. "
            "To score it, make it the job's model with `--set model=...`."
        )


def save_language_model(
    model: Any, peft_model: Any, processor: Processor | None, setup: Setup, folder: Path
) -> None:
    """Write the trained model for `from_pretrained`. `peft_model` is what `apply_lora` returned."""
    load = partial(load_model, type(model), options=replace(setup.load_options, purpose="save"))
    save_tokenizer(model, processor, setup, folder)
    finish_weights(model, peft_model, load, setup.training, setup.model, setup.base_model, folder)
    model.save_pretrained(folder)
    restore_config(setup.base_model, folder)


def save_tokenizer(model: Any, processor: Processor | None, setup: Setup, folder: Path) -> None:
    """Save the tokenizer and any processor, with the chat template that was trained on.

    This also adds the template's stop tokens to `model.generation_config`, so save the model afterwards.
    """
    tokenizer: Any = AutoTokenizer.from_pretrained(setup.model.folder)
    vocabulary = _data_vocabulary(setup)
    for recipe in setup.manifest.recipes.values():
        if templates := recipe.get("templates"):
            is_stock_template = templates.items() <= vocabulary.templates.items()
            if not is_stock_template or not tokenizer.chat_template:
                tokenizer.chat_template = templates["default"]
            _add_eos_ids(model.generation_config, [vocabulary.added[token] for token in recipe["stops"]])
    if processor:
        processor.save(folder, tokenizer.chat_template)
    tokenizer.save_pretrained(folder)
    restore_tokenizer_files(setup.base_model, folder)


def _add_eos_ids(generation_config: Any, stop_ids: list[int]) -> None:
    eos_ids = generation_config.eos_token_id
    if not isinstance(eos_ids, list):
        eos_ids = [] if eos_ids is None else [eos_ids]
    generation_config.eos_token_id = list(dict.fromkeys(eos_ids + stop_ids))


def _data_vocabulary(setup: Setup) -> Vocabulary:
    """Return the vocabulary that the data was prepared with."""
    return load_vocabulary(setup.store, setup.manifest.recipes[setup.manifest.kind]["vocabulary"])


def _repair_generation_config(model: Any) -> None:
    """Make an invalid generation config valid: by setting `do_sample` if that suffices, else by a reset.

    `transformers` loads configs that it refuses to save, which would fail a run at its very end.
    """
    original = model.generation_config
    sampling = copy.copy(original)
    sampling.do_sample = True
    reset: Any = GenerationConfig(bos_token_id=original.bos_token_id, eos_token_id=original.eos_token_id)
    for config, change in ((original, ""), (sampling, "`do_sample` is set"), (reset, "it is reset")):
        try:
            config.validate(strict=True)
        except ValueError:
            continue
        model.generation_config = config
        if change:
            log.warning("The model's generation config is not valid, so in the trained model %s.", change)
        return


def _resize_embeddings(model: Any, setup: Setup) -> None:
    """Extend the embeddings if the tokenizer has added tokens beyond them. Under LoRA, refuse instead."""
    token_count = max(_data_vocabulary(setup).added.values(), default=0) + 1
    embedding_count = model.get_input_embeddings().weight.shape[0]
    if token_count <= embedding_count:
        return
    if setup.training.lora:
        raise JobError(
            f"model: its tokenizer has {token_count:,} tokens and its embeddings {embedding_count:,}. "
            "LoRA would leave the new ones untrained, so train without it."
        )
    log.warning(
        "The tokenizer has %d tokens, so the model's %d embeddings are extended.",
        token_count,
        embedding_count,
    )
    model.resize_token_embeddings(token_count)
