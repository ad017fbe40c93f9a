"""Wraps the model's `AutoProcessor`, which turns images into placeholder tokens and pixel tensors."""

import json
import shutil
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from PIL import Image

from headrace.errors import JobError
from headrace.models import Model
from headrace.store import Store
from headrace.store.hashing import digest_value

_TOKEN_TYPE_KEYS = ("token_type_ids", "mm_token_type_ids")
_CONFIG_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class MissingPackageError(JobError):
    """The processor needs a package such as torchvision, which only images have a use for."""


class ProcessorSpec(TypedDict):
    """What a recipe holds about the processor."""

    files: str
    """The digest of the model's configuration and tokenizer files."""
    options: dict[str, Any]
    """The job's `processor_kwargs`."""
    token: NotRequired[str]
    """The image token. It is absent only until the processor has been asked for it."""


def describe_processor(model: Model, store: Store, options: Mapping[str, Any]) -> ProcessorSpec | None:
    """Return the processor's entry in a recipe, or None for a model that takes no images.

    The image token is cached, so that an unchanged job does not load `transformers`.
    """
    if not (
        any((model.folder / name).exists() for name in _CONFIG_FILES) and "vision_config" in model.config
    ):
        if options:
            raise JobError(f"processor_kwargs: {model.name} has no image processor.")
        return None
    spec: ProcessorSpec = {"files": model.metadata_digest(), "options": dict(options)}
    key = digest_value("image token", spec)
    token = store.cache_get(key, str) or Processor(model, spec).token
    store.cache_put(key, token)
    return {**spec, "token": token}


def load_processor(model: Model, options: Mapping[str, Any]) -> Any:
    """Return the model's `AutoProcessor`, or raise `JobError`."""
    from transformers import AutoProcessor

    try:
        copied = json.loads(json.dumps(options))  # a deep copy, as `transformers` pops keys
        processor: Any = AutoProcessor.from_pretrained(model.folder, trust_remote_code=False, **copied)
    except (OSError, ValueError, ImportError, AttributeError) as error:
        if "torchvision" in str(error).lower():
            raise MissingPackageError(
                f"model: the image processor of {model.name} needs torchvision. Install the version that "
                "goes with your torch. Chats without images need none."
            ) from None
        cause = str(error).strip().partition("\n")[0]
        raise JobError(f"model: cannot load the image processor of {model.name}: {cause}") from None
    for name in options:
        if not (hasattr(processor, name) or hasattr(processor.image_processor, name)):
            raise JobError(f"processor_kwargs: the processor of {model.name} has no setting '{name}'.")
    return processor


class Processor:
    """The model's processor, with the options of a `ProcessorSpec`. Text alone needs none of its packages."""

    def __init__(self, model: Model, spec: Mapping[str, Any]) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self._model, self._options = model, spec["options"]
        try:
            tokenizer, token = self._processor.tokenizer, getattr(self._processor, "image_token", None)
        except MissingPackageError:
            if self._options:
                raise
            tokenizer = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
            config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
            token_id = getattr(config, "image_token_id", None)
            token = None if token_id is None else tokenizer.convert_ids_to_tokens(token_id)
        if not (token := spec.get("token", token)):
            raise JobError(f"model: cannot load the image processor of {model.name}: it has no image token.")
        self.token = str(token)
        self.token_id = int(tokenizer.convert_tokens_to_ids(self.token))

    def save(self, folder: Path, chat_template: Any) -> None:
        """Write the processor's files. If it cannot be loaded, they are those of the base model."""
        try:
            self._processor.chat_template = chat_template
            self._processor.save_pretrained(folder)
        except MissingPackageError:
            for name in filter(lambda name: (self._model.folder / name).exists(), _CONFIG_FILES):
                shutil.copyfile(self._model.folder / name, folder / name)

    @cached_property
    def _processor(self) -> Any:
        return load_processor(self._model, self._options)

    def expand_image_token(self, size: tuple[int, int]) -> str:
        """Return the placeholder text that replaces the image token, for an image of this (width, height)."""
        ids = self._process([Image.new("RGB", size)])["input_ids"][0]
        return str(self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def build_inputs(self, images: Sequence[Image.Image], input_ids: Any) -> dict[str, Any]:
        """Return the model's image inputs, such as `pixel_values`, for one sample with these images.

        `input_ids` has shape `[tokens]`, and the results are on its device. The processor sees only the
        images, so any token type ids are computed again for the whole sample, with shape `[1, tokens]`.
        """
        import torch

        inputs = dict(self._process(images))
        image_ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        for name in inputs.keys() & _TOKEN_TYPE_KEYS:
            inputs[name] = torch.isin(input_ids.cpu(), image_ids[inputs[name] > 0]).long()[None]
        return {name: value.to(input_ids.device) for name, value in inputs.items()}

    def _process(self, images: Sequence[Image.Image]) -> Any:
        """Run the processor on a text that holds nothing but one image token for each image."""
        text = self.token * len(images)
        return self._processor(
            text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
        )
