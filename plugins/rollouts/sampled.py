"""Puts the tokens that a sampler drew in place of the tokenizer's own, and aligns their logprobs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.plugin import Notes
from headrace.plugins.chat.fitting import Marked
from headrace.plugins.rollouts.records import Reply
from headrace.tokenizer.encoder import Encoded
from headrace.tokenizer.token_bytes import TokenBytes

MISMATCH = "tokenizer mismatch: replies whose sampled ids are another tokenizer's, encoded anew without them"
UNALIGNED = "sampled tokens whose logprobs cannot be aligned, not used"


class Aligned(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    """NaN where there is none."""
    stop_sampled: bool = False


def with_sampled(
    marked: Marked, replies: Sequence[Reply | None], spellings: TokenBytes, notes: Notes
) -> tuple[Marked, NDArray[np.float32]]:
    """The new tokens, and a logprob or NaN for each."""
    ids, offsets = marked.encoded.ids, marked.encoded.offsets
    id_runs, logprob_runs, copied = [], [], 0
    growth, unchosen = np.zeros((2, len(replies)), np.int64)
    for number, reply in enumerate(replies):
        start, end = int(marked.starts[number]), int(marked.ends[number])
        stop_sampled = False
        if reply and (reply.ids or reply.pieces):
            new, logprobs, stop_sampled = align(ids[start:end].tolist(), reply, spellings, notes)
            id_runs += [ids[copied:start], np.array(new, np.uint32)]
            logprob_runs += [np.full(start - copied, np.nan), np.array(logprobs)]
            growth[number], copied = len(new) - (end - start), end
        if reply and reply.cut_off and not stop_sampled and end - start > 1:
            notes["replies cut off by a length limit, whose stop token is not trained"] += 1
            unchosen[number] = 1
    shifts = np.concatenate([[0], np.cumsum(growth)])
    offsets = offsets + shifts[np.searchsorted(marked.owners, np.arange(len(offsets)))]
    encoded = Encoded(np.concatenate([*id_runs, ids[copied:]]), offsets, marked.encoded.suspect)
    moved = replace(
        marked, encoded=encoded, starts=marked.starts + shifts[:-1], ends=marked.ends + shifts[1:] - unchosen
    )
    return moved, np.concatenate([*logprob_runs, np.full(len(ids) - copied, np.nan)]).astype(np.float32)


def align(own: list[int], reply: Reply, spellings: TokenBytes, notes: Notes) -> Aligned:
    """`own` is the tokenizer's encoding of the reply as the template renders it, through its stop token."""
    logprobs = reply.logprobs or [np.nan] * len(reply.ids or reply.pieces)
    if reply.ids:
        if spliced := _spliced(own, reply.ids, logprobs, spellings):
            return spliced
        notes[MISMATCH] += 1
    ids = spellings.ids_of(reply.pieces)
    if ids and (spliced := _spliced(own, ids, logprobs, spellings)):
        return spliced
    aligned, used = _by_bytes(spellings.of(own), reply.pieces, logprobs)
    notes[UNALIGNED] += len(reply.logprobs) - used if reply.logprobs else 0
    return Aligned(own, aligned)


def _spliced(own: list[int], ids: list[int], logprobs: list[float], spellings: TokenBytes) -> Aligned | None:
    """The sampled ids as they are, if they spell the reply or a run of its tokens, such as its text."""
    if not spellings.knows(ids):
        return None
    pieces, sampled = spellings.of(own), b"".join(spellings.of(ids))
    # Templates trim replies and write calls anew, so they may differ from what was sampled in white space.
    for end in (len(own), len(own) - 1):
        if b"".join(b"".join(pieces[:end]).split()) == b"".join(sampled.split()):
            return Aligned(ids + own[end:], logprobs + [np.nan] * (len(own) - end), end == len(own))
    text, edges = (
        b"".join(pieces),
        {edge: n for n, edge in enumerate(accumulate(map(len, pieces), initial=0))},
    )
    start = text.find(sampled)
    first, end = edges.get(start, -1), edges.get(start + len(sampled), -1)
    if min(first, end) < 0 or not sampled.strip():
        return None
    logprobs = [np.nan] * first + logprobs + [np.nan] * (len(own) - end)
    return Aligned(own[:first] + ids + own[end:], logprobs, end == len(own))


def _by_bytes(own: list[bytes], pieces: list[bytes], logprobs: list[float]) -> tuple[list[float], int]:
    """A token that is exactly some sampled ones gets their summed logprob. Also says how many were used."""
    sampled = b"".join(pieces)
    start = b"".join(own).find(sampled.strip())
    if start < 0 or not sampled.strip():
        return [np.nan] * len(own), 0
    start -= len(sampled) - len(sampled.lstrip())
    edges = {edge: n for n, edge in enumerate(accumulate(map(len, pieces), initial=start))}
    aligned, used = [], 0
    for piece, end in zip(own, accumulate(map(len, own)), strict=True):
        first, last = edges.get(end - len(piece)), edges.get(end)
        if first is None or last is None or b"".join(pieces[first:last]) != piece:
            aligned.append(np.nan)
        else:
            aligned.append(sum(logprobs[first:last]))
            used += last - first
    return aligned, used
