"""Opens a language model so that it fits the prepared data, and saves what goes with its weights."""

import copy
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig

from headrace.errors import JobError, TokenizerMismatchError
from headrace.models.loading import build_model
from headrace.plugin.learner import Setup, load_options
from headrace.plugins.images.processor import Processor
from headrace.tokenizer.resolve import resolve_tokenizer
from headrace.tokenizer.vocabulary import Vocabulary, load_vocabulary

log = logging.getLogger(__name__)


def open_model(setup: Setup) -> tuple[Any, Processor | None]:
    """With its image processor, if the data was prepared with one."""
    recipes = setup.manifest.recipes
    check_tokenizer(setup, recipes[setup.manifest.kind]["vocabulary"])
    described = next(filter(None, (recipe.get("processor") for recipe in recipes.values())), None)
    processor = Processor(setup.model, described) if described else None
    model = build_model(
        AutoModelForImageTextToText if described else AutoModelForCausalLM, setup.model, load_options(setup)
    )
    _make_room_for_added_tokens(model, setup)
    _repair_generation_config(model)
    return model, processor


def check_tokenizer(setup: Setup, vocabulary: str) -> None:
    """`evaluate --model` can name a model for which the shards' ids mean something else."""
    own = resolve_tokenizer(setup.model, setup.store, fast=False).vocabulary
    found, prepared = (load_vocabulary(setup.store, name) for name in (own, vocabulary))
    if (found.widths, found.added) != (prepared.widths, prepared.added):
        raise TokenizerMismatchError(
            f"{setup.model.name} has another tokenizer than the data was prepared with. "
            "To score it, make it the job's model with `--set model=...`."
        )


def save_description(model: Any, processor: Processor | None, setup: Setup, folder: Path) -> None:
    """Saves the tokenizer with the template that was trained on, and gives the model its stop tokens."""
    tokenizer: Any = AutoTokenizer.from_pretrained(setup.model.folder)
    generation, vocabulary = model.generation_config, _vocabulary(setup)
    for recipe in setup.manifest.recipes.values():
        if templates := recipe.get("templates"):
            if not templates.items() <= vocabulary.templates.items() or not tokenizer.chat_template:
                tokenizer.chat_template = templates["default"]
            known = generation.eos_token_id
            known = known if isinstance(known, list) else [] if known is None else [known]
            stops = [vocabulary.added[token] for token in recipe["stops"]]
            generation.eos_token_id = list(dict.fromkeys(known + stops))
    if processor:
        processor.loaded.chat_template = tokenizer.chat_template
        processor.loaded.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _vocabulary(setup: Setup) -> Vocabulary:
    return load_vocabulary(setup.store, setup.manifest.recipes[setup.manifest.kind]["vocabulary"])


def _repair_generation_config(model: Any) -> None:
    """`transformers` loads settings that it refuses to save, which would fail a run at its very end."""
    given = model.generation_config
    tokens = {name: getattr(given, name) for name in ("bos_token_id", "eos_token_id")}
    sampling = copy.copy(given)
    sampling.do_sample = True
    for config, change in (
        (given, ""),
        (sampling, "`do_sample` is set"),
        (GenerationConfig(**tokens), "it is reset"),
    ):
        with suppress(ValueError):
            config.validate(strict=True)
            model.generation_config = config
            if change:
                log.warning("The model's generation config is not valid, so in the trained model %s.", change)
            return


def _make_room_for_added_tokens(model: Any, setup: Setup) -> None:
    needed = max(_vocabulary(setup).added.values(), default=0) + 1
    have = model.get_input_embeddings().weight.shape[0]
    if needed <= have:
        return
    if setup.training.lora:
        raise JobError(
            f"model: its tokenizer has {needed:,} tokens and its embeddings {have:,}. "
            "LoRA would leave the new ones untrained, so train without it."
        )
    log.warning("The tokenizer has %d tokens, so the model's %d embeddings are extended.", needed, have)
    model.resize_token_embeddings(needed)
