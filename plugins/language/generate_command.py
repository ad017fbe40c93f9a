"""`headrace generate` for a language model."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from headrace.errors import JobError
from headrace.models.loading import load_model
from headrace.plugin import Generation
from headrace.plugins.images.decoding import decode_image

_DEFAULT_MAX_NEW_TOKENS = 256


def generate_text(request: Generation, *, is_chat: bool) -> str:
    """Load the model and return its response, which is also written to `request.out` if that is set.

    With `is_chat` the prompt is a user's message, and otherwise it is the text to continue. Decoding is
    greedy unless the request has a temperature.
    """
    has_vision = "vision_config" in request.model.config
    accepts_image = has_vision and is_chat
    if request.given and not accepts_image:
        raise JobError(
            f"{request.model.name} takes nothing beside its prompt, so it has no use for {request.given}."
        )
    tokenizer: Any = (AutoProcessor if accepts_image else AutoTokenizer).from_pretrained(request.model.folder)
    if is_chat:
        content: str | list[dict[str, Any]] = request.prompt
        if has_vision:
            content = [*_load_image_parts(request.given), {"type": "text", "text": request.prompt}]
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
    else:
        inputs = tokenizer(request.prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs["input_ids"].numel():
        raise JobError("The prompt is empty, so there is nothing to continue.")

    model = load_model(AutoModelForImageTextToText if has_vision else AutoModelForCausalLM, request.model)
    sampling: dict[str, Any] = {"do_sample": False}
    if request.temperature:
        sampling = {"do_sample": True, "temperature": request.temperature}
    torch.manual_seed(request.seed)
    output = model.generate(
        **inputs.to(model.device), max_new_tokens=request.max_tokens or _DEFAULT_MAX_NEW_TOKENS, **sampling
    )
    text: str = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    if request.out:
        try:
            request.out.write_text(text, "utf-8")
        except OSError as error:
            raise JobError(f"Cannot write {request.out}: {error.strerror}.") from None
    return text


def _load_image_parts(path: Path | None) -> list[dict[str, Any]]:
    """Return the image as the one part of a message's content, or no part if there is no image."""
    if path is None:
        return []
    try:
        return [{"type": "image", "image": decode_image(path.read_bytes())}]
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is corrupt, or not an image"
        raise JobError(f"Cannot read the image {path}: {cause}.") from None
