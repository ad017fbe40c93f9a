"""`headrace generate` for a language model."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from headrace.errors import JobError
from headrace.models.loading import load_model
from headrace.plugin import Generation
from headrace.plugins.images.pictures import open_picture

_TOKENS = 256


def answer(wanted: Generation, *, chat: bool) -> dict[str, Any]:
    """With `chat` the prompt is a user's message, and else the text to continue."""
    sees = "vision_config" in wanted.model.config
    if wanted.given and not (sees and chat):
        raise JobError(
            f"{wanted.model.name} takes nothing beside its prompt, so it has no use for {wanted.given}."
        )
    tokenizer: Any = (AutoProcessor if sees and chat else AutoTokenizer).from_pretrained(wanted.model.folder)
    if chat:
        content = [*_image_parts(wanted), {"type": "text", "text": wanted.prompt}] if sees else wanted.prompt
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": content}], **options)
    else:
        inputs = tokenizer(wanted.prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs["input_ids"].numel():
        raise JobError("The prompt is empty, so there is nothing to continue.")

    model = load_model(AutoModelForImageTextToText if sees else AutoModelForCausalLM, wanted.model)
    sampling = (
        {"do_sample": True, "temperature": wanted.temperature} if wanted.temperature else {"do_sample": False}
    )
    torch.manual_seed(wanted.seed)
    output = model.generate(
        **inputs.to(model.device), max_new_tokens=wanted.max_tokens or _TOKENS, **sampling
    )
    text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    if wanted.out:
        try:
            wanted.out.write_text(text, "utf-8")
        except OSError as error:
            raise JobError(f"Cannot write {wanted.out}: {error.strerror}.") from None
    return {"text": text}


def _image_parts(wanted: Generation) -> list[dict[str, Any]]:
    try:
        return [{"type": "image", "image": open_picture(wanted.given.read_bytes())}] if wanted.given else []
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or not one"
        raise JobError(f"Cannot read the image {wanted.given}: {cause}.") from None
