"""Batched greedy generation from tokenized prompts, for evaluation."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from headrace import progress
from headrace.models.precision import autocast

_MAX_BATCH_SIZE = 16


class Prompt(NamedTuple):
    """A tokenized prompt. It is hashable, so that equal prompts can be generated for once."""

    ids: tuple[int, ...]
    images: tuple[str, ...] = ()
    """The names of its images in the store."""


def generate(
    model: Any,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    stop_ids: list[int],
    load_image_inputs: Callable[[Sequence[str], torch.Tensor], dict[str, torch.Tensor]],
) -> Iterator[list[int]]:
    """Yield the greedy continuation of each prompt, in order, without its stop token.

    `load_image_inputs` takes a prompt's images and ids, and returns the model's keyword arguments for them.
    """
    pad_id = stop_ids[0]
    config = GenerationConfig(
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=stop_ids,
        pad_token_id=pad_id,
        repetition_penalty=1.0,
    )
    with progress.open_bar("generate", len(prompts), "prompt") as bar:
        for batch in _batch_prompts(prompts):
            # Pad on the left, so that all continuations begin in the same column.
            width = max(len(prompt.ids) for prompt in batch)
            ids = torch.tensor(
                [[pad_id] * (width - len(p.ids)) + list(p.ids) for p in batch], device=model.device
            )
            mask = torch.tensor(
                [[0] * (width - len(p.ids)) + [1] * len(p.ids) for p in batch], device=model.device
            )
            image_inputs = load_image_inputs(batch[0].images, ids[0]) if batch[0].images else {}
            with autocast(model.device):
                output = model.generate(
                    input_ids=ids, attention_mask=mask, generation_config=config, **image_inputs
                )
            for continuation in output[:, width:].tolist():
                yield list(takewhile(lambda token: token not in stop_ids, continuation))
            bar.update(len(batch))


def _batch_prompts(prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
    """Group consecutive prompts into batches. A prompt with images gets a batch to itself."""

    def batch_key(index: int) -> int:
        return -1 - index if prompts[index].images else index // _MAX_BATCH_SIZE

    for _, indices in groupby(range(len(prompts)), batch_key):
        yield [prompts[index] for index in indices]
