"""Generates a model's replies to held-out prompts: on all ranks, and only those that are not cached."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from headrace.manifest import read_manifest
from headrace.plugin.examples import Completion, Prompt
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath
from headrace.store.reply_cache import ReplyCache
from headrace.workspace import Workspace

if TYPE_CHECKING:
    from headrace.training.builder import RunBuilder

log = logging.getLogger(__name__)


def complete_in_training(builder: "RunBuilder", prompts: Sequence[Prompt]) -> list[Completion]:
    """Return the completions by the weights of this moment. All of `builder.replicas` must call this."""
    ranks = builder.replicas
    share = _take_share(prompts, ranks.rank, ranks.size)
    completions = [(share[index], completion) for index, completion in builder.complete_prompts(share)]
    by_prompt = dict(pair for pairs in ranks.gather_objects(completions) for pair in pairs)
    return [by_prompt[prompt] for prompt in prompts]


def complete_cached(
    workspace: Workspace, builder: "RunBuilder", manifest: StorePath, weights: str, prompts: Sequence[Prompt]
) -> list[Completion]:
    """Return the completions by a saved model, whose digest is `weights`. All replicas must call this."""
    ranks, cache = builder.replicas, _open_cache(workspace, manifest, weights)
    by_prompt = {prompt: cache[key] for prompt in prompts if (key := digest_value(prompt)) in cache}
    by_prompt = ranks.broadcast(by_prompt)  # before any rank adds to the cache
    missing = set(prompts) - by_prompt.keys()
    if prompts:
        log.info("Generating %d replies. %d are cached.", len(missing), len(by_prompt))
    share, completions = _take_share(list(missing), ranks.rank, ranks.size), {}
    with cache:
        for index, completion in builder.complete_prompts(share) if share else ():
            completions[share[index]] = cache[digest_value(share[index])] = completion
    for each in ranks.gather_objects(completions):
        by_prompt |= each
    return [by_prompt[prompt] for prompt in prompts]


def _take_share(prompts: Sequence[Prompt], rank: int, size: int) -> list[Prompt]:
    """Return one rank's distinct prompts. They are dealt in sorted order, so ranks get a like mix."""
    return sorted(set(prompts))[rank::size]


def _open_cache(workspace: Workspace, manifest: StorePath, weights: str) -> ReplyCache[Completion]:
    """Open a model's cache. The recipe's other keys change the prompts, and so the keys within the cache."""
    contents = read_manifest(manifest)[1]
    recipe = contents.recipes[contents.kind]
    decoding = [recipe.get(key) for key in ("vocabulary", "stops", "processor")]
    return ReplyCache(workspace.store, (weights, decoding), Completion)
