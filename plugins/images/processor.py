"""The model's own processor, which turns an image into placeholder tokens and into pixel tensors."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from headrace.errors import JobError
from headrace.models import Model
from headrace.store import Store
from headrace.store.hashing import digest_value

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def describe_processor(model: Model, store: Store, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a recipe holds of it, or None for a model that takes no images."""
    files = ("preprocessor_config.json", "processor_config.json")
    if not (any((model.folder / name).exists() for name in files) and "vision_config" in model.config):
        if options:
            raise JobError(f"processor_kwargs: {model.name} has no image processor.")
        return None
    description = {"files": model.description_digest(), "options": dict(options)}
    key = digest_value("image token", description)
    token = store.cache_get(key, str) or Processor(model, description).token
    store.cache_put(key, token)
    return description | {"token": token}


class Processor:
    def __init__(self, model: Model, description: Mapping[str, Any]) -> None:
        from transformers import AutoProcessor

        options = json.loads(json.dumps(description["options"]))  # `transformers` takes keys out of it
        try:
            self.loaded: Any = AutoProcessor.from_pretrained(model.folder, trust_remote_code=False, **options)
            self.token = str(self.loaded.image_token)
            self.token_id = int(self.loaded.tokenizer.convert_tokens_to_ids(self.token))
        except (OSError, ValueError, ImportError, AttributeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise JobError(f"model: cannot load the image processor of {model.name}: {cause}") from None
        for name in description["options"]:
            if not (hasattr(self.loaded, name) or hasattr(self.loaded.image_processor, name)):
                raise JobError(f"processor_kwargs: the processor of {model.name} has no setting '{name}'.")

    def expansion(self, size: tuple[int, int]) -> str:
        """The text that takes the place of one image's token."""
        ids = self._process([Image.new("RGB", size)])["input_ids"][0]
        return str(self.loaded.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def inputs(self, images: Sequence[Image.Image], input_ids: Any) -> dict[str, Any]:
        """What the model needs beside the `input_ids` of a sample that has these images."""
        import torch

        found = dict(self._process(images))
        own_ids = found.pop("input_ids")
        found.pop("attention_mask", None)
        for name in found.keys() & _TOKEN_TYPES:
            found[name] = torch.isin(input_ids.cpu(), own_ids[found[name] > 0]).long()[None]
        return {name: value.to(input_ids.device) for name, value in found.items()}

    def _process(self, images: Sequence[Image.Image]) -> Any:
        text = self.token * len(images)
        return self.loaded(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
