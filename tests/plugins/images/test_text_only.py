"""Vision-language models whose processors need torchvision, which is not installed, on chats of text."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from headrace.training.optimizer import accumulate_gradients
from tests import tiny
from tests.support import sums
from tests.training.ranks import make_builder

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
LINEAR = {f"linear_{key}": 8 for key in ("key_head_dim", "value_head_dim")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
GEMMA = {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 4, "global_head_dim": 16}
# The text model's settings, the vision tower's, the processor's name and the image processor's.
MODELS = {
    "qwen2_5_vl": (
        {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}},
        QWEN_VISION,
        "Qwen2_5_VL",
        "Qwen2VL",
    ),
    "qwen3_5": (LINEAR, QWEN_VISION, "Qwen3VL", "Qwen2VL"),
    "gemma4": (GEMMA, SIZES | {"num_key_value_heads": 2, "head_dim": 16}, "Gemma4", "Gemma4"),
    "mistral3": ({"model_type": "mistral"}, SIZES | {"model_type": "pixtral"}, "Pixtral", "Pixtral"),
}


@pytest.mark.parametrize("architecture", MODELS)
def test_it_trains_as_the_plain_model_would_and_keeps_its_processor(fresh, architecture):
    text, vision, processor, image_processor = MODELS[architecture]
    tokenizer, folder = (
        tiny.tokenizer_for(tiny.CHATML + "{# <|image_pad|> <|endoftext|> #}", "<|im_end|>"),
        fresh.folder / "m",
    )
    text = TEXT | text | {"vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(architecture, text_config=text, vision_config=vision)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    names = {
        "processor_class": f"{processor}Processor",
        "image_processor_type": f"{image_processor}ImageProcessor",
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(names))
    train = {"steps": 1, "rows_per_step": 1, "device": "cpu"}
    job = fresh.job(sums(12), model="m", seq_len=128, holdout=0.3, train=train)

    builder = make_builder(job.file, job.store, job.manifest())
    batch = next(iter(builder.loader("train")))
    (lengths,) = batch["lengths"]
    samples = zip(
        *(batch[key][:, : sum(lengths)].split(lengths, 1) for key in ("input_ids", "labels")), strict=True
    )
    expected = sum(model(input_ids=ids, labels=labels).loss * (labels > 0).sum() for ids, labels in samples)
    loss = accumulate_gradients(builder.learner, batch, 0, builder.setup.ranks)["loss"]
    assert len(lengths) > 1
    assert loss == pytest.approx(expected.item() / batch["denominator"], rel=1e-4)
    saved = Path(job.report("run", "--set", "train.lora.rank=2")["model"])
    assert (saved / "preprocessor_config.json").exists() or (saved / "processor_config.json").exists()
    assert type(transformers.AutoModelForImageTextToText.from_pretrained(saved)) is type(model)
