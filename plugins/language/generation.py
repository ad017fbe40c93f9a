"""Batched generation from tokenized prompts, for evaluation and for `headrace generate`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from transformers import GenerationConfig

from headrace import progress
from headrace.causal.decoding import Continuation, Decoder, Request
from headrace.causal.limits import Limits
from headrace.errors import JobError
from headrace.models.precision import autocast
from headrace.plugin.examples import Prompt

_MAX_PADDED_BATCH_SIZE = 16

LoadImageInputs = Callable[[Sequence[str], torch.Tensor], Mapping[str, torch.Tensor]]
"""Takes a prompt's images and ids, and returns the model's keyword arguments for them."""


def generate(
    model: Any,
    dtype: torch.dtype,
    prompts: Sequence[Prompt],
    stop_ids: list[int],
    load_image_inputs: LoadImageInputs,
    sampling: Mapping[str, Any] | None = None,
) -> Iterator[Continuation]:
    """Yield the continuation of each prompt, in any order. `sampling` has keys of a `GenerationConfig`.

    Without any, decoding is greedy, whatever the model's own configuration says.

    `Decoder` takes the prompts that it can. The others go through the model's own `generate`.
    """
    requests = [_fit_to_context(model, prompt) for prompt in prompts]
    plain = [index for index, prompt in enumerate(prompts) if not (prompt.images or sampling)]
    with (
        torch.no_grad(),
        autocast(model.device, dtype, keeps_copies=True),
        progress.open_bar("generate", len(prompts), "prompt") as bar,
    ):
        shared: list[int] = []
        if len(plain) > 1:
            decoder = Decoder(model)
            shared = [index for index in plain if decoder.accepts(requests[index])]
            for continuation in decoder.decode([requests[index] for index in shared], stop_ids):
                yield continuation._replace(request=shared[continuation.request])
                bar.update()
        for batch in _cut_batches(
            prompts, requests, set(range(len(prompts))).difference(shared), Limits.of(model)
        ):
            first = prompts[batch[0]]
            ids = torch.tensor(first.ids, device=model.device)
            image_inputs = load_image_inputs(first.images, ids) if first.images else {}
            yield from _generate_padded(
                model, {n: requests[n] for n in batch}, stop_ids, sampling, image_inputs
            )
            bar.update(len(batch))


def _fit_to_context(model: Any, prompt: Prompt) -> Request:
    """Return a request whose reply ends where the model's positions do."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and len(prompt.ids) > context:
        raise JobError(f"A prompt has {len(prompt.ids):,} tokens, and the model has {context:,} positions.")
    room = context + 1 - len(prompt.ids) if context else prompt.max_new_tokens
    return Request(prompt.ids, min(prompt.max_new_tokens, room))


def _cut_batches(
    prompts: Sequence[Prompt], requests: list[Request], indices: set[int], limits: Limits
) -> Iterator[list[int]]:
    """Group prompts of similar length and equal limit. One with images, or past `limits`, is alone."""
    by_limit: dict[int, list[int]] = {}
    for index in sorted(indices, key=lambda index: (len(prompts[index].ids), index)):
        length = len(requests[index].ids) + requests[index].max_new_tokens
        if prompts[index].images or length > limits.sample_tokens:
            yield [index]
        else:
            by_limit.setdefault(requests[index].max_new_tokens, []).append(index)
    for group in by_limit.values():
        for start in range(0, len(group), _MAX_PADDED_BATCH_SIZE):
            yield group[start : start + _MAX_PADDED_BATCH_SIZE]


def _generate_padded(
    model: Any,
    requests: Mapping[int, Request],
    stop_ids: list[int],
    sampling: Mapping[str, Any] | None,
    image_inputs: Mapping[str, torch.Tensor],
) -> Iterator[Continuation]:
    """Generate for one batch, padded on the left so that all continuations begin in the same column."""
    pad_id = stop_ids[0] if stop_ids else 0
    limit = min(request.max_new_tokens for request in requests.values())
    config = GenerationConfig(
        max_new_tokens=limit,
        eos_token_id=stop_ids or None,
        pad_token_id=pad_id,
        **{"do_sample": False, "repetition_penalty": 1.0, **(sampling or {})},
    )
    width = max(len(request.ids) for request in requests.values())
    ids = [[pad_id] * (width - len(each.ids)) + list(each.ids) for each in requests.values()]
    mask = [[0] * (width - len(each.ids)) + [1] * len(each.ids) for each in requests.values()]
    output = model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        generation_config=config,
        synced_gpus=False,  # under FSDP only this rank generates
        **image_inputs,
    )
    for index, row in zip(requests, output[:, width:].tolist(), strict=True):
        kept = list(takewhile(lambda token: token not in stop_ids, row))
        yield Continuation(index, kept, len(kept) == limit)
