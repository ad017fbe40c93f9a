"""The batch of the preference kind, and the collator that builds it."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch

from headrace.plans.plan import Row
from headrace.plugins.language.batch import LanguageBatch
from headrace.plugins.language.rows import TokenSequence, pack_rows
from headrace.plugins.preference.rows import StoredSequence, read_sequences
from headrace.shards.groups import GroupReader
from headrace.store import Store


class StepCounts(TypedDict):
    """The denominators of a preference loss, over all ranks. Each is at least 1."""

    samples: int
    replies: int
    """A pair has two, and a thumb one."""
    chosen_targets: int
    """The trained tokens of the chosen replies."""
    chosen_tokens: int
    """The same with their prompts, but for each sequence's first token."""


class PreferenceBatch(LanguageBatch):
    """A chat batch of twice `seq_len` columns, whose `lengths` lists sequences. A pair has at least two.

    The lists below have an entry for each sequence, row after row.
    """

    sample_ids: list[int]
    """The number of its pair or thumb in this batch, from 0."""
    is_chosen: list[bool]
    unrelated_replies: list[list[int]]
    """The ids of a reply to another prompt, from which KTO estimates its baseline."""
    counts: StepCounts


def collate(
    local_rows: Sequence[Row], global_rows: Sequence[Row], *, store: Store, capacity: int, pad_token_id: int
) -> PreferenceBatch:
    """Build the batch of this rank's rows."""
    rows: list[list[TokenSequence]] = []
    sample_ids: list[int] = []
    is_chosen, unrelated_replies = [], []
    for row in local_rows:
        rows.append([])
        for member, (shard, index) in zip(
            () if row.sample_indices is None else row.sample_indices, row.samples, strict=True
        ):
            assert row.group is not None
            sequences, sample_id = read_sequences(shard, index), sample_ids[-1] + 1 if sample_ids else 0
            others = _find_unrelated(row.group, int(member), sequences[0])
            for sequence in sequences:
                images = list(map(store.local_path, sequence.images))
                ids = torch.from_numpy(sequence.ids.astype(np.int64))
                rows[-1].append(TokenSequence(ids, torch.from_numpy(sequence.is_target), images))
                sample_ids.append(sample_id)
                is_chosen.append(sequence.is_chosen)
                other = next((each for each in others if each.is_chosen == sequence.is_chosen), others[0])
                length = np.append(other.is_target[other.reply_start :], False).argmin()
                unrelated_replies.append(other.ids[other.reply_start : other.reply_start + length].tolist())
    batch = pack_rows(rows, [row.source for row in local_rows], capacity, pad_token_id)
    return {
        **batch,
        "denominator": max(sum(row.targets for row in global_rows), 1),
        "sample_ids": sample_ids,
        "is_chosen": is_chosen,
        "unrelated_replies": unrelated_replies,
        "counts": _count(global_rows),
    }


def _find_unrelated(group: GroupReader, member: int, own: StoredSequence) -> list[StoredSequence]:
    """Return the sample before this one in the split, or if that has the same prompt a more distant one.

    Unlike a neighbour in the step, it is the same in every epoch and after data is appended, so its reference
    logprobs stay cached.
    """
    for distance in (2**power for power in range(len(group.lengths).bit_length())):
        others = read_sequences(*group.locate(np.array([(member - distance) % len(group.lengths)]))[0])
        if not np.array_equal(others[0].ids[: others[0].reply_start], own.ids[: own.reply_start]):
            break
    return others


def _count(rows: Sequence[Row]) -> StepCounts:
    samples = [read_sequences(*sample) for row in rows for sample in row.samples]
    chosen = [sequence for sample in samples for sequence in sample if sequence.is_chosen]
    return {
        "samples": len(samples) or 1,
        "replies": sum(len({sequence.is_chosen for sequence in sample}) for sample in samples) or 1,
        "chosen_targets": sum(int(sequence.is_target.sum()) for sequence in chosen) or 1,
        "chosen_tokens": sum(len(sequence.ids) - 1 for sequence in chosen) or 1,
    }
