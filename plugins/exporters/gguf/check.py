"""Checks a GGUF file in `llama-server` against the model that the gate has scored."""

import logging
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from headrace.errors import JobError
from headrace.models import Model
from headrace.models.lifetime import release_memory
from headrace.models.loading import LoadOptions, load_model
from headrace.plugin.examples import Prompt
from headrace.plugin.exporter import HeldOut, HeldOutPrompt
from headrace.plugins.exporters.gguf.llama_server import Post, run_llama_server
from headrace.plugins.exporters.gguf.vocabulary import load_tokenizer
from headrace.plugins.language.generation import Generator
from headrace.shards.groups import GroupReader

log = logging.getLogger(__name__)

MAX_REPLIES = 32
MAX_REPLY_TOKENS = 32

_TOP_TOKENS = 5
_NEAR_TIE = math.log(3)
"""Rounding swaps tokens that are about as likely. A fault also swaps those that are far apart."""
_TEXT_PROMPT_TOKENS = 64
_ANSWER_KEYS = ("completion_probabilities", "stop_type")
_STOP = -1
"""Stands for the end of a reply, whichever stop token makes it."""


def check_gguf(file: Path, model: Model, held_out: HeldOut, limit: float) -> float:
    """Return the share of the gated model's greedy replies that llama.cpp agrees with at every token.

    A share of tokens would hide a fault, since most of a short reply follows from its first token.
    Raise `JobError` if that is below `limit`, or if any prompt has other tokens than in training.
    """
    tokenizer, recipe = load_tokenizer(model), held_out.manifest.recipes[held_out.manifest.kind]
    prompts = held_out.prompts or list(islice(_iter_text_prompts(held_out, tokenizer), MAX_REPLIES))
    if not prompts:
        raise JobError("nothing is held out to check it on. Raise `holdout`, or add a `role: eval` source.")
    count = min(len(prompts), MAX_REPLIES)
    asked = [prompts[number * len(prompts) // count].ids for number in range(count)]
    stop_ids = tokenizer.convert_tokens_to_ids(
        recipe.get("stops") or list(filter(None, [tokenizer.eos_token]))
    )
    replies = _generate_replies(model, held_out, asked, stop_ids)
    release_memory()

    with run_llama_server(file, max(map(len, asked)) + 2 * MAX_REPLY_TOKENS) as post:
        for prompt in prompts:
            _compare_tokens(prompt.ids, _tokenize(post, prompt, recipe), tokenizer)
        for stop in stop_ids:
            if _generate_token(post, asked[0], stop)["stop_type"] != "eos":
                raise JobError(f"llama.cpp does not end a reply at {tokenizer.convert_ids_to_tokens(stop)}.")
        filler = tokenizer("a", add_special_tokens=False).input_ids[-1]
        agreed = sum(
            all(gap <= _NEAR_TIE for gap in _iter_gaps(post, prompt, reply, stop_ids, filler))
            for prompt, reply in zip(asked, replies, strict=True)
        )
    summary = f"llama.cpp agrees with {agreed} of the gated model's {count} replies"
    if agreed / count < limit:
        raise JobError(f"{summary}, and `min_agreement` is {limit:g}. A finer `quantize` may keep more.")
    log.info("All %d prompts have the tokens of training, and %s.", len(prompts), summary)
    return agreed / count


def _iter_text_prompts(held_out: HeldOut, tokenizer: Any) -> Iterator[HeldOutPrompt]:
    """Yield the beginnings of the held-out samples, for a kind without conversations."""
    for group in held_out.manifest.groups("held_out"):
        for shard, rows in GroupReader(held_out.store, group).iter_shards():
            for row in rows.tolist():
                ids = shard.tokens("input_ids", row).tolist()
                text = tokenizer.decode(
                    ids[: min(len(ids) // 2 + 1, _TEXT_PROMPT_TOKENS)], skip_special_tokens=True
                )
                if text:
                    yield HeldOutPrompt(tokenizer(text).input_ids, {"prompt": text})


def _generate_replies(
    model: Model, held_out: HeldOut, prompts: Sequence[list[int]], stop_ids: list[int]
) -> list[list[int]]:
    """Return the start of the gated model's reply to each prompt, with `_STOP` if it ends."""
    options = LoadOptions.for_inference(held_out.training.precision, held_out.device)
    options = replace(options, quantize=bool(held_out.training.quantize))
    module = load_model(AutoModelForCausalLM, model, options)
    # llama-server needs a position beyond the last token that it generates.
    room = module.config.max_position_embeddings - 1
    requests = [Prompt(tuple(ids), max(min(MAX_REPLY_TOKENS, room - len(ids)), 1)) for ids in prompts]
    continuations = sorted(Generator(module, options.dtype, stop_ids, lambda *_: {}).generate(requests))
    return [[*ids, *[_STOP] * (not is_truncated)] for _, ids, is_truncated in continuations]


def _tokenize(post: Post, prompt: HeldOutPrompt, recipe: Mapping[str, Any]) -> list[int]:
    """Return the tokens that llama-server gives the model when a client sends this prompt."""
    text = prompt.request.get("prompt")
    if text is None:
        text = post("/apply-template", prompt.request)["prompt"]
        # A server tells the template today's date, and training has told it the job's `template_date`.
        for form in re.findall(r"strftime_now\(['\"](.+?)['\"]\)", " ".join(recipe["templates"].values())):
            text = text.replace(
                date.today().strftime(form), date.fromisoformat(recipe["date"]).strftime(form), 1
            )
    return list(post("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"])


def _compare_tokens(expected: list[int], actual: list[int], tokenizer: Any) -> None:
    if actual != expected:
        at = sum(takewhile(bool, map(operator.eq, expected, actual)))
        ours, theirs = (
            tokenizer.convert_ids_to_tokens(ids[max(at - 2, 0) : at + 6]) for ids in (expected, actual)
        )
        raise JobError(
            f"llama.cpp gives a held-out prompt other tokens than training did, from token {at + 1} on: "
            f"{theirs} in place of {ours}. It reads the chat template or the tokenizer otherwise."
        )


def _iter_gaps(
    post: Post, prompt: list[int], reply: list[int], stop_ids: list[int], filler: int
) -> Iterator[float]:
    """Yield, for each token of the reply, how far llama.cpp's logprob for it is below its highest one.

    It is made to generate `filler`, since llama-server fails on a token that is part of a character.
    """
    for position, token in enumerate(reply):
        answer = _generate_token(post, prompt + reply[:position], filler)
        top = answer["completion_probabilities"][0]["top_logprobs"]
        wanted = stop_ids if token == _STOP else [token]
        yield next((top[0]["logprob"] - each["logprob"] for each in top if each["id"] in wanted), math.inf)


def _generate_token(post: Post, prompt: list[int], token: int) -> Any:
    """Force one token. The probabilities in the answer are those before the bias."""
    forcing = {"n_predict": 1, "temperature": 0, "logit_bias": [[token, 1000]]}
    return post(
        "/completion", {"prompt": prompt, "n_probs": _TOP_TOKENS, "response_fields": _ANSWER_KEYS, **forcing}
    )
