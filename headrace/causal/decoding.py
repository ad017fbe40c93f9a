"""Batched decoding that computes and stores a shared prompt once.

1. Sort the prompts, so that those with a common beginning are neighbours, and cut them into batches.
2. Run a batch's prompts as prefix trees, without padding, and keep each layer's keys and values.
3. Decode all rows in step. A row leaves the batch as soon as it stops.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.causal.attention import Packing, packed_attention
from headrace.causal.kernels import is_close
from headrace.causal.kv_cache import KvCache
from headrace.causal.limits import Limits
from headrace.causal.prefix_tree import PrefixTree, TokenKeys, common_prefix_length
from headrace.models.placement import computing_in_fp32

log = logging.getLogger(__name__)

_MAX_ROWS = 512
_CPU_TREE_TOKENS = 768
"""The tokens in one pass, besides those of its first prompt. More would fall out of the CPU's caches."""
_MAX_TREE_TOKENS = 8192
_TREE_TOKENS_PER_SHARED = 16
"""Each pass begins with the shared prefix, so a long one makes for longer passes."""
_CPU_CACHE_BYTES = 2 << 30


class Request(NamedTuple):
    """A prompt to continue."""

    ids: Sequence[int]
    max_new_tokens: int


class Continuation(NamedTuple):
    """The tokens that a model has generated."""

    request: int
    """The index of the request."""
    ids: list[int]
    """Without the stop token."""
    is_truncated: bool


ChooseTokens = Callable[[Tensor, list[int]], list[int]]
"""Takes the logits of some rows, `[rows, vocabulary]`, and each one's request. Returns their next tokens."""


def choose_greedily(logits: Tensor, _: list[int]) -> list[int]:
    return logits.argmax(-1).tolist()


class Decoder:
    """Decodes with a `transformers` causal language model, in eval mode and without gradients.

    The constructor checks the model on a few random prompts. Ask `accepts` before `decode`.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._limits = Limits.of(model)
        try:
            with computing_in_fp32(model):
                self._bytes_per_token = self._probe()
            if torch.is_autocast_enabled(model.device.type):
                self._bytes_per_token //= 2
        except Exception as error:  # models differ in many ways
            log.info("%s generates without shared prompts: %s", type(model).__name__, repr(error)[:200])
            self._bytes_per_token = 0

    def accepts(self, request: Request) -> bool:
        """Return whether this gives the model's own result. It applies no sliding window."""
        limit = min([self._limits.sample_tokens, *self._limits.windows.values()])
        return bool(self._bytes_per_token) and len(request.ids) + request.max_new_tokens <= limit

    def decode(
        self, requests: Sequence[Request], stop_ids: Collection[int], choose: ChooseTokens = choose_greedily
    ) -> Iterator[Continuation]:
        """Yield each request's continuation, as soon as it is complete."""
        groups = _separate_longest(requests)
        for batch in (batch for indices in groups for batch in self._cut_batches(requests, indices)):
            prompts = [np.array(requests[index].ids, np.int64) for index in batch]
            cache, logits = self._prefill(prompts)
            rows = [Continuation(index, [], False) for index in batch]
            while True:
                is_finished = []
                for row, token in zip(rows, choose(logits, [row.request for row in rows]), strict=True):
                    if token not in stop_ids:
                        row.ids.append(token)
                    is_truncated = len(row.ids) == requests[row.request].max_new_tokens
                    is_finished.append(is_truncated or token in stop_ids)
                    if is_finished[-1]:
                        yield row._replace(is_truncated=is_truncated)
                if all(is_finished):
                    break
                rows = [rows[index] for index in cache.remove_rows(is_finished)]
                positions = [len(requests[row.request].ids) + len(row.ids) - 1 for row in rows]
                logits = self._step(cache, [row.ids[-1] for row in rows], positions)

    def _cut_batches(self, requests: Sequence[Request], indices: list[int]) -> Iterator[list[int]]:
        """Yield the indices of each batch, sorted by prompt. Its cache fits even if no row stops."""
        device = self._model.device
        free_bytes = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _CPU_CACHE_BYTES
        batch: list[int] = []
        first, longest_prompt, longest_reply = np.empty(0, np.int64), 0, 0
        for index in sorted(indices, key=lambda index: tuple(requests[index].ids)):
            ids, limit = np.array(requests[index].ids, np.int64), requests[index].max_new_tokens
            longest_prompt, longest_reply = max(longest_prompt, len(ids)), max(longest_reply, limit)
            columns = longest_prompt - common_prefix_length(first, ids) + longest_reply
            is_full = (len(batch) + 1) * columns * self._bytes_per_token > free_bytes
            if batch and (is_full or len(batch) == _MAX_ROWS):
                yield batch
                batch = []
            if not batch:
                first, longest_prompt, longest_reply = ids, len(ids), limit
            batch.append(index)
        if batch:
            yield batch

    def _prefill(self, prompts: list[TokenKeys]) -> tuple[KvCache, Tensor]:
        """Run sorted prompts, and return their cache and the logits of each one's next token."""
        device, lengths = self._model.device, list(map(len, prompts))
        shared_length = min(common_prefix_length(prompts[0], prompts[-1]), min(lengths) - 1)
        cache, logits = KvCache(lengths, shared_length, device), []
        wanted = max(_CPU_TREE_TOKENS, _TREE_TOKENS_PER_SHARED * shared_length)
        wanted = _MAX_TREE_TOKENS if device.type == "cuda" else min(wanted, _MAX_TREE_TOKENS)
        for rows in _cut_trees(prompts, min(wanted, self._limits.pass_tokens - max(lengths))):
            tree = PrefixTree.build(prompts[rows])
            tokens = np.zeros((len(prompts[rows]), max(lengths)), np.int64)
            paths = np.split(tree.inverse_indices, np.cumsum(lengths[rows])[:-1])
            for row, path in zip(tokens, paths, strict=True):
                row[:shared_length], row[shared_length - len(path) :] = np.split(path, [shared_length])
            indices = torch.from_numpy(tokens).to(device)
            ids = np.concatenate(prompts[rows])[tree.first_indices]
            positions = np.concatenate(list(map(np.arange, lengths[rows])))[tree.first_indices]
            packing = Packing(
                lengths[rows], device, tree, store=partial(cache.store, rows=rows, tokens=indices)
            )
            logits.append(self._run(ids[None], positions[None], packing, logits_to_keep=indices[:, -1])[0])
        return cache, torch.cat(logits)

    def _step(self, cache: KvCache, ids: list[int], positions: list[int]) -> Tensor:
        """Run one more token in each row, and return the logits of the next, `[rows, vocabulary]`."""
        cache.advance()
        packing = Packing([], self._model.device, attend=cache.attend)
        return self._run(np.array(ids)[:, None], np.array(positions)[:, None], packing)[:, 0]

    def _run(self, ids: TokenKeys, positions: TokenKeys, packing: Packing, **options: Any) -> Tensor:
        input_ids, position_ids = (torch.from_numpy(each).to(self._model.device) for each in (ids, positions))
        with packed_attention(self._model):
            output = self._model(
                input_ids=input_ids, position_ids=position_ids, packing=packing, use_cache=False, **options
            )
        logits: Tensor = output.logits
        return logits

    def _probe(self) -> int:
        """Return the cache's bytes for each token. Raise unless the logits are those of plain passes."""
        texts = [[3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 2, 1, 6], [3, 4, 7, 1]]
        cache, first_logits = self._prefill([np.array(ids[:-1], np.int64) for ids in texts])
        next_logits = self._step(cache, [ids[-1] for ids in texts], [len(ids) - 1 for ids in texts])
        inputs = (torch.tensor([ids], device=self._model.device) for ids in texts)
        expected = torch.stack([self._model(input_ids=ids, use_cache=False).logits[0, -2:] for ids in inputs])
        if not is_close(torch.stack([first_logits, next_logits], 1), expected):
            raise ValueError("its logits differ")
        return cache.bytes_per_token


def _separate_longest(requests: Sequence[Request]) -> list[list[int]]:
    """Group the indices. Among many prompts the longest go apart, since a cache is padded to its longest."""
    lengths = np.array([len(request.ids) for request in requests])
    if len(requests) <= _MAX_ROWS:
        return [list(range(len(requests)))]
    is_long = lengths > np.quantile(lengths, 0.9)
    return [np.flatnonzero(~is_long).tolist(), np.flatnonzero(is_long).tolist()]


def _cut_trees(prompts: list[TokenKeys], max_tokens: int) -> Iterator[slice]:
    """Cut sorted prompts into the runs that go through the model together."""
    start = new_tokens = 0
    for row in range(1, len(prompts)):
        new_tokens += len(prompts[row]) - common_prefix_length(prompts[row - 1], prompts[row])
        if new_tokens > max_tokens:
            yield slice(start, row)
            start, new_tokens = row, 0
    yield slice(start, len(prompts))
