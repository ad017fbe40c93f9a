"""Batched generation from tokenized prompts: for evaluation, sampled rounds and `headrace generate`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from headrace import progress
from headrace.causal.decoding import ChooseTokens, Continuation, Decoder, Request, choose_greedily
from headrace.causal.limits import Limits
from headrace.errors import DivergedError, JobError
from headrace.models.precision import autocast
from headrace.plugin.examples import Prompt
from headrace.plugin.sampling import Draw

_MAX_PADDED_BATCH_SIZE = 16

LoadImageInputs = Callable[[Sequence[str], torch.Tensor], Mapping[str, torch.Tensor]]
"""Takes a prompt's images and ids, and returns the model's keyword arguments for them."""


@dataclass(frozen=True)
class Generator:
    """Continues prompts. `Decoder` takes those that it can, and the model's own `generate` the rest."""

    model: Any
    dtype: torch.dtype
    stop_ids: list[int]
    load_image_inputs: LoadImageInputs

    def generate(
        self, prompts: Sequence[Prompt], options: Mapping[str, Any] | None = None
    ) -> Iterator[Continuation]:
        """Yield the continuation of each prompt, in any order. `options` has keys of a `GenerationConfig`.

        Without any, decoding is greedy, whatever the model's own configuration says.
        """
        with progress.open_bar("generate", len(prompts), "prompt") as bar:
            for continuation in self._continue(prompts, choose_greedily, options):
                yield continuation
                bar.update()

    def sample(self, prompts: Sequence[Prompt], seeds: Sequence[int], temperature: float) -> list[Draw]:
        """Draw a reply to each prompt from the whole distribution. Each depends only on its own seed."""
        sampler = _TokenSampler(seeds, temperature)
        for index, ids, is_truncated in self._continue(prompts, sampler.choose, None):
            draw, length = sampler.draws[index], len(ids) + (not is_truncated)
            # A padded batch goes on drawing for the rows that have stopped.
            sampler.draws[index] = Draw(draw.ids[:length], draw.logprobs[:length], is_truncated)
        return sampler.draws

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.model)

    def _continue(
        self, prompts: Sequence[Prompt], choose: ChooseTokens, options: Mapping[str, Any] | None
    ) -> Iterator[Continuation]:
        model = self.model
        requests = [_fit_to_context(model, prompt) for prompt in prompts]
        plain = [index for index, prompt in enumerate(prompts) if not (prompt.images or options)]
        with torch.no_grad(), autocast(model.device, self.dtype, keeps_copies=True):
            shared: list[int] = []
            if len(plain) > 1:
                shared = [index for index in plain if self._decoder.accepts(requests[index])]
                for continuation in self._decoder.decode(
                    [requests[index] for index in shared],
                    self.stop_ids,
                    lambda logits, rows: choose(logits, [shared[row] for row in rows]),
                ):
                    yield continuation._replace(request=shared[continuation.request])
            others = set(range(len(prompts))).difference(shared)
            for batch in _cut_batches(prompts, requests, others, Limits.of(model)):
                first = prompts[batch[0]]
                ids = torch.tensor(first.ids, device=model.device)
                inputs: dict[str, Any] = dict(
                    self.load_image_inputs(first.images, ids) if first.images else {}
                )
                if choose is not choose_greedily:
                    inputs["logits_processor"] = LogitsProcessorList([partial(_force_choice, choose, batch)])
                yield from _generate_padded(
                    model, {n: requests[n] for n in batch}, self.stop_ids, options, inputs
                )


class _TokenSampler:
    """Draws tokens by inverting the cumulative distribution, and records them with their logprobs."""

    def __init__(self, seeds: Sequence[int], temperature: float) -> None:
        self._generators = list(map(np.random.default_rng, seeds))
        self._temperature = temperature
        self.draws = [Draw([], []) for _ in seeds]

    def choose(self, logits: Tensor, requests: list[int]) -> list[int]:
        logprobs = (logits.float() / self._temperature).log_softmax(-1)
        cumulative = logprobs.exp().cumsum_(-1)
        totals = cumulative[:, -1:]
        if totals.isnan().any():
            raise DivergedError("The model's logits are not finite, so no reply can be sampled. Lower `lr`.")
        uniforms = totals.new_tensor([[1 - self._generators[request].random()] for request in requests])
        tokens = torch.searchsorted(cumulative, uniforms * totals)
        ids: list[int] = tokens[:, 0].tolist()
        for request, token, logprob in zip(
            requests, ids, logprobs.gather(1, tokens)[:, 0].tolist(), strict=True
        ):
            self.draws[request].ids.append(token)
            self.draws[request].logprobs.append(logprob)
        return ids


def _force_choice(choose: ChooseTokens, requests: list[int], _: Tensor, logits: Tensor) -> Tensor:
    """Return logits from which greedy decoding takes the tokens that `choose` does."""
    tokens = torch.tensor(choose(logits, requests), device=logits.device)
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)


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
    options: Mapping[str, Any] | None,
    inputs: Mapping[str, Any],
) -> Iterator[Continuation]:
    """Generate for one batch, padded on the left so that all continuations begin in the same column."""
    pad_id = stop_ids[0] if stop_ids else 0
    limit = min(request.max_new_tokens for request in requests.values())
    config = GenerationConfig(
        max_new_tokens=limit,
        eos_token_id=stop_ids or None,
        pad_token_id=pad_id,
        **{"do_sample": False, "repetition_penalty": 1.0, **(options or {})},
    )
    width = max(len(request.ids) for request in requests.values())
    ids = [[pad_id] * (width - len(each.ids)) + list(each.ids) for each in requests.values()]
    mask = [[0] * (width - len(each.ids)) + [1] * len(each.ids) for each in requests.values()]
    output = model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        generation_config=config,
        synced_gpus=False,  # under FSDP only this rank generates
        **inputs,
    )
    for index, row in zip(requests, output[:, width:].tolist(), strict=True):
        kept = list(takewhile(lambda token: token not in stop_ids, row))
        yield Continuation(index, kept, len(kept) == limit)
