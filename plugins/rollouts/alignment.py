"""Puts the tokens that a sampler drew in place of the tokenizer's encoding, and aligns their logprobs.

A text can be tokenized in several ways, and a logprob holds only for the tokens that were sampled.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.plugin import Notes
from headrace.plugins.chat.truncation import ReplyTokens
from headrace.plugins.rollouts.records import Reply
from headrace.tokenizer.encoder import Encoded
from headrace.tokenizer.token_bytes import TokenBytes

MISMATCH_NOTE = (
    "tokenizer mismatch: replies whose sampled ids are another tokenizer's, encoded anew without them"
)
UNALIGNED_NOTE = "sampled tokens whose logprobs cannot be aligned, not used"


class Alignment(NamedTuple):
    """The tokens to train for one reply, through its stop token."""

    ids: list[int]
    logprobs: list[float]
    """The sampler's logprob of each, or NaN."""
    has_sampled_stop: bool = False
    """Whether the stop token is among the sampled ones, rather than only the template's."""


def restore_sampled_tokens(
    spans: ReplyTokens, replies: Sequence[Reply | None], token_bytes: TokenBytes, notes: Notes
) -> tuple[ReplyTokens, NDArray[np.float32]]:
    """Replace each reply's tokens with those of `align_reply`. `replies` has one entry for each span.

    Return the new tokens with their spans moved to match, and the sampler's logprob or NaN for every token.
    The span of a truncated reply ends before its stop token, which the policy did not choose.
    """
    ids, offsets = spans.encoded.ids, spans.encoded.offsets
    id_chunks, logprob_chunks = [], []
    copied_end = 0  # `ids` is copied up to here
    length_changes, untrained_stops = np.zeros((2, len(replies)), np.int64)
    for index, reply in enumerate(replies):
        if reply is None:
            continue
        start, end = int(spans.starts[index]), int(spans.ends[index])
        has_sampled_stop = False
        if reply.ids or reply.tokens:
            new_ids, logprobs, has_sampled_stop = align_reply(
                ids[start:end].tolist(), reply, token_bytes, notes
            )
            id_chunks += [ids[copied_end:start], np.array(new_ids, np.uint32)]
            logprob_chunks += [np.full(start - copied_end, np.nan), np.array(logprobs)]
            length_changes[index] = len(new_ids) - (end - start)
            copied_end = end
        if reply.is_truncated and not has_sampled_stop and end - start > 1:
            notes["replies cut off by a length limit, whose stop token is not trained"] += 1
            untrained_stops[index] = 1
    id_chunks.append(ids[copied_end:])
    logprob_chunks.append(np.full(len(ids) - copied_end, np.nan))

    shifts = np.concatenate([[0], np.cumsum(length_changes)])  # how far the start of each span moves
    offsets = offsets + shifts[np.searchsorted(spans.sequence_indices, np.arange(len(offsets)))]
    new_spans = replace(
        spans,
        encoded=Encoded(np.concatenate(id_chunks), offsets, spans.encoded.has_mismatch),
        starts=spans.starts + shifts[:-1],
        ends=spans.ends + shifts[1:] - untrained_stops,
    )
    return new_spans, np.concatenate(logprob_chunks).astype(np.float32)


def align_reply(rendered_ids: list[int], reply: Reply, token_bytes: TokenBytes, notes: Notes) -> Alignment:
    """Return the tokens to train for a reply, with their logprobs, by the first method that works.

    `rendered_ids` is the tokenizer's encoding of the reply in the rendered template, through its stop token.

    1. Use the sampled ids, if they spell the reply. If they do not, they are another tokenizer's.
    2. Use the sampled token strings, if each is one token of this tokenizer and they spell the reply.
    3. Keep `rendered_ids`, and give logprobs to those whose bytes line up with sampled tokens.
    """
    logprobs = reply.logprobs or [np.nan] * len(reply.ids or reply.tokens)
    if reply.ids:
        if alignment := _splice(rendered_ids, reply.ids, logprobs, token_bytes):
            return alignment
        notes[MISMATCH_NOTE] += 1
    sampled_ids = token_bytes.to_ids(reply.tokens)
    if sampled_ids and (alignment := _splice(rendered_ids, sampled_ids, logprobs, token_bytes)):
        return alignment
    aligned_logprobs, used_count = _align_by_bytes(token_bytes.to_bytes(rendered_ids), reply.tokens, logprobs)
    notes[UNALIGNED_NOTE] += len(reply.logprobs) - used_count if reply.logprobs else 0
    return Alignment(rendered_ids, aligned_logprobs)


def _splice(
    rendered_ids: list[int], sampled_ids: list[int], logprobs: list[float], token_bytes: TokenBytes
) -> Alignment | None:
    """Put the sampled ids, unchanged, in place of the rendered ids that they spell. Return None if none."""
    if not token_bytes.has_ids(sampled_ids):
        return None
    rendered_tokens = token_bytes.to_bytes(rendered_ids)
    sampled_text = b"".join(token_bytes.to_bytes(sampled_ids))
    length = len(rendered_ids)

    # They may spell the whole reply, with or without its stop token. White space is ignored, because
    # templates trim replies and write tool calls anew.
    for end in (length, length - 1):
        if _remove_white_space(b"".join(rendered_tokens[:end])) == _remove_white_space(sampled_text):
            logprobs = logprobs + [np.nan] * (length - end)
            return Alignment(sampled_ids + rendered_ids[end:], logprobs, has_sampled_stop=end == length)

    # Or they may spell exactly some consecutive tokens of it, such as its text without its tool calls.
    boundaries = _token_boundaries(rendered_tokens, 0)
    byte_offset = b"".join(rendered_tokens).find(sampled_text)
    start, end = boundaries.get(byte_offset, -1), boundaries.get(byte_offset + len(sampled_text), -1)
    if min(start, end) < 0 or not sampled_text.strip():
        return None
    ids = rendered_ids[:start] + sampled_ids + rendered_ids[end:]
    logprobs = [np.nan] * start + logprobs + [np.nan] * (length - end)
    return Alignment(ids, logprobs, has_sampled_stop=end == length)


def _align_by_bytes(
    rendered_tokens: list[bytes], sampled_tokens: list[bytes], logprobs: list[float]
) -> tuple[list[float], int]:
    """Return a logprob or NaN for each rendered token, and how many sampled tokens were used.

    A rendered token that has exactly the bytes of consecutive sampled tokens gets the sum of their logprobs.
    """
    sampled_text = b"".join(sampled_tokens)
    byte_offset = b"".join(rendered_tokens).find(sampled_text.strip())
    if byte_offset < 0 or not sampled_text.strip():
        return [np.nan] * len(rendered_tokens), 0
    byte_offset -= len(sampled_text) - len(sampled_text.lstrip())
    boundaries = _token_boundaries(sampled_tokens, byte_offset)
    aligned_logprobs = []
    used_count = 0
    for token, byte_end in zip(rendered_tokens, accumulate(map(len, rendered_tokens)), strict=True):
        start, end = boundaries.get(byte_end - len(token)), boundaries.get(byte_end)
        if start is None or end is None or b"".join(sampled_tokens[start:end]) != token:
            aligned_logprobs.append(np.nan)
        else:
            aligned_logprobs.append(sum(logprobs[start:end]))
            used_count += end - start
    return aligned_logprobs, used_count


def _token_boundaries(tokens: list[bytes], first_offset: int) -> dict[int, int]:
    """Map the byte offset of each boundary between tokens, both ends included, to the tokens before it."""
    return {offset: count for count, offset in enumerate(accumulate(map(len, tokens), initial=first_offset))}


def _remove_white_space(text: bytes) -> bytes:
    return b"".join(text.split())
