"""`headrace generate` for a language model."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from headrace.causal.decoding import Continuation
from headrace.errors import JobError
from headrace.models.loading import LoadOptions, load_model
from headrace.plugin import Generation
from headrace.plugin.examples import Prompt
from headrace.plugins.images.decoding import decode_image
from headrace.plugins.images.processor import MissingPackageError, load_processor
from headrace.plugins.language.generation import Generator

_DEFAULT_MAX_NEW_TOKENS = 256


class TextGenerator:
    """The model and the tokenizer of a request. Decoding is greedy unless the request has a temperature."""

    def __init__(self, request: Generation, *, is_chat: bool) -> None:
        self._request = request
        self._is_chat = is_chat
        self._has_vision = "vision_config" in request.model.config
        accepts_image = self._has_vision and is_chat
        if request.given and not accepts_image:
            raise JobError(
                f"{request.model.name} takes nothing beside its prompt, so it has no use for {request.given}."
            )
        self._image = request.given and _load_image(request.given)
        self._options = LoadOptions.for_inference(request.precision)
        self.processor: Any = None
        if accepts_image:  # it may hold the chat template
            with suppress(*([] if self._image else [MissingPackageError])):
                self.processor = load_processor(request.model, {})
        self.processor = self.processor or AutoTokenizer.from_pretrained(request.model.folder)
        self.tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply. Reading them loads the model."""
        ids = self._model.generation_config.eos_token_id
        ids = [*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(ids) if token is not None]

    def continue_texts(self, texts: Sequence[str]) -> list[Continuation]:
        """Return the continuation of each text, in order. With the request's image there must be only one."""
        options: dict[str, Any] = {"add_special_tokens": not self._is_chat}
        image_inputs = {}
        if self._image:
            inputs = self.processor(text=list(texts), images=[[self._image]], return_tensors="pt", **options)
            image_inputs = dict(inputs.to(self._model.device))
            id_lists = image_inputs.pop("input_ids").tolist()
            del image_inputs["attention_mask"]
        else:
            id_lists = self.tokenizer(list(texts), **options)["input_ids"]
        if not all(id_lists):
            raise JobError("The prompt is empty, so there is nothing to continue.")
        limit, images = self._request.max_tokens or _DEFAULT_MAX_NEW_TOKENS, ("given",) * bool(self._image)
        prompts = [Prompt(tuple(ids), limit, images) for ids in id_lists]
        sampling: dict[str, Any] = {}
        if self._request.temperature:
            sampling |= {"do_sample": True, "temperature": self._request.temperature}
        if (penalty := self._model.generation_config.repetition_penalty) not in (None, 1):
            sampling["repetition_penalty"] = penalty
        generator = Generator(self._model, self._options.dtype, self.stop_ids, lambda *_: image_inputs)
        return sorted(generator.generate(prompts, sampling))

    @cached_property
    def _model(self) -> Any:
        auto_class = AutoModelForImageTextToText if self._has_vision else AutoModelForCausalLM
        model = load_model(auto_class, self._request.model, self._options)
        torch.manual_seed(self._request.seed)
        return model


def continue_text(request: Generation) -> str:
    """Return the model's continuation of the prompt, and write it to `request.out` if that is set."""
    generator = TextGenerator(request, is_chat=False)
    (continuation,) = generator.continue_texts([request.prompt])
    text: str = generator.tokenizer.decode(continuation.ids, skip_special_tokens=True)
    write_output(request.out, text)
    return text


def write_output(path: Path | None, text: str) -> None:
    """Write the text to the file of `--out`, if there is one."""
    try:
        if path:
            path.write_text(text, "utf-8")
    except OSError as error:
        raise JobError(f"Cannot write {path}: {error.strerror}.") from None


def _load_image(path: Path) -> Any:
    try:
        return decode_image(path.read_bytes())
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is corrupt, or not an image"
        raise JobError(f"Cannot read the image {path}: {cause}.") from None
