"""Continues token sequences with a causal language model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from headrace import progress
from headrace.models.precision import autocast

_AT_ONCE = 16


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    images: tuple[str, ...] = ()
    """Their files in the store."""


def continuations(
    model: Any,
    prompts: Sequence[Prompt],
    most: int,
    stops: list[int],
    image_inputs: Callable[[Sequence[str], torch.Tensor], dict[str, torch.Tensor]],
) -> Iterator[list[int]]:
    """The likeliest token each time, up to a stop token, which is left out."""
    config = GenerationConfig(
        do_sample=False,
        max_new_tokens=most,
        eos_token_id=stops,
        pad_token_id=stops[0],
        repetition_penalty=1.0,
    )
    # A prompt with images runs alone.
    batches = groupby(
        enumerate(prompts), lambda pair: -1 - pair[0] if pair[1].images else pair[0] // _AT_ONCE
    )
    with progress.bar("generate", len(prompts), "prompt") as bar:
        for _, numbered in batches:
            some = [prompt for _, prompt in numbered]
            width = max(len(prompt.ids) for prompt in some)
            ids = torch.tensor(
                [[stops[0]] * (width - len(p.ids)) + list(p.ids) for p in some], device=model.device
            )
            mask = torch.tensor(
                [[0] * (width - len(p.ids)) + [1] * len(p.ids) for p in some], device=model.device
            )
            inputs = image_inputs(some[0].images, ids[0]) if some[0].images else {}
            with autocast(model.device):
                output = model.generate(
                    input_ids=ids, attention_mask=mask, generation_config=config, **inputs
                )
            yield from (
                list(takewhile(lambda token: token not in stops, row)) for row in output[:, width:].tolist()
            )
            bar.update(len(some))
