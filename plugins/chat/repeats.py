"""The `repeats` stage: trains each reply once, in a log that repeats a conversation at every turn.

A record is *continued* if a longer one begins with all of it. It is then dropped, and the longer one trains
its replies. If the longer one lacks its reasoning, it stays, and the longer one has its replies as context.
Other records are left as they are, even if they share their first turns.
"""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3
from msgspec import Struct, structs

from headrace.errors import Drop
from headrace.plugins.chat.conversation import AnyConversation, Conversation
from headrace.plugins.chat.logs import LOGGED
from headrace.plugins.language.documents import Document
from headrace.shards.accounting import HIDDEN
from headrace.shards.parts import Listing, Part
from headrace.steps.stage import (
    NotCachedError,
    PartContext,
    Step,
    Workspace,
    find_holdout_by,
    run_always,
    run_step,
)

WITH_SEQUELS = f"{HIDDEN}conversations with several replies"
"""The note that parsing adds. Without it on any part, no record can continue another."""

_RECORD_TYPE: Any = AnyConversation | Document
_REPLY = np.dtype(
    [("record", "<u4"), ("key", "<u8"), ("reasoning", "<u8"), ("weight", "<f8"), ("is_last", "?")]
)
"""`key` hashes the conversation through this reply, without reasoning. `reasoning` is the length of that."""


def has_sequels(part: Part) -> bool:
    return WITH_SEQUELS in part.notes


def has_earlier_reply(conversation: Conversation) -> bool:
    return any(message.role == "assistant" for message in conversation.messages[:-1])


class _Edits(Struct):
    """The input of `_ApplyEdits`."""

    data: str
    weights: dict[int, list[float]]
    """By record, the new weight of each of its replies. An empty list drops the record."""


@dataclass
class _Chain:
    """The replies of one record."""

    part: int
    record: int
    keys: list[int]
    reasoning: list[int]
    weights: list[float]
    new_weights: list[float]


@dataclass(frozen=True)
class _HashReplies(Step):
    """The step from a part's records to an array of `_REPLY`. A record with `only_last` repeats nothing."""

    name = "replies"
    only_first: bool

    def settings(self) -> object:
        return self.only_first

    def build(self, context: PartContext) -> str:
        rows = []
        for item in context.items(_RECORD_TYPE):
            record = item.value
            if not isinstance(record, Conversation) or record.only_last:
                continue
            hasher, reasoning, turn = blake3(record.tools.encode()), 0, []
            for message in record.messages:
                calls = message.calls and [(call.name, call.arguments) for call in message.calls]
                turn.append((message.role, message.content, calls, message.images))
                if message.role == "assistant":
                    reasoning += len(message.reasoning)
                    key = int.from_bytes(hasher.update(msgspec.msgpack.encode(turn)).digest(8))
                    rows.append((item.record, key, reasoning, message.weight, message is record.messages[-1]))
                    turn = []
                    if self.only_first:
                        break
        return context.store.put(np.array(rows, _REPLY).tobytes())


class _ApplyEdits(Step):
    name = "repeats"

    def settings(self) -> object:
        return None

    def build(self, context: PartContext) -> str:
        edits = context.store.get_value(context.part.data, _Edits)
        context.part = structs.replace(context.part, data=edits.data)
        items = []
        for item in context.items(_RECORD_TYPE):
            weights = edits.weights.get(item.record)
            if weights == []:
                context.drop(item.record, Drop("continued by another record", "that one trains its replies"))
                continue
            items.append(item)
            if weights:
                replies = (message for message in item.value.messages if message.role == "assistant")
                for reply, weight in zip(replies, weights, strict=True):
                    context.notes["replies that another record trains, kept as context"] += (
                        weight < reply.weight
                    )
                    reply.weight = weight
        return context.store.put_value(items)


def train_replies_once(workspace: Workspace, listing: Listing) -> Listing:
    """Run the stage on one source. Like deduplication, it is off under `dedup: none`.

    It is also off under `holdout_by: record`, where merging would move replies across the split.
    """
    if workspace.job.dedup == "none" or find_holdout_by(workspace) == "record":
        return listing
    # Where no two records have the same first reply, which is usual, the others need not be hashed.
    first_keys = np.concatenate(_hash_replies(workspace, listing, only_first=True))["key"]
    if len(np.unique(first_keys)) == len(first_keys):
        return listing
    store = workspace.store
    chains = _find_related(_hash_replies(workspace, listing, only_first=False))
    repeated = _find_repeated(chains)
    # Under `overlong: drop`, one long record would lose all of its replies.
    if workspace.job.sources[listing.source].options["overlong"] != "drop":
        _merge_into_longest(chains, is_log=any(LOGGED in part.notes for part in listing.parts))
    _mask_repeated(chains, repeated)

    edits: dict[int, _Edits] = {}
    for chain in chains:
        if chain.new_weights != chain.weights:
            part_edits = edits.setdefault(chain.part, _Edits(listing.parts[chain.part].data, {}))
            part_edits.weights[chain.record] = chain.new_weights
    parts = list(listing.parts)
    inputs = [structs.replace(parts[number], data=store.put_value(each)) for number, each in edits.items()]
    edited = run_step(workspace, _ApplyEdits(), listing.with_parts(inputs)).parts if inputs else []
    if len(edited) < len(inputs):  # a dry run gives only the cached ones
        raise NotCachedError
    for number, part in zip(edits, edited, strict=True):
        parts[number] = part
    return listing.with_parts(parts)


def _hash_replies(workspace: Workspace, listing: Listing, *, only_first: bool) -> list[Any]:
    parts = run_always(workspace, _HashReplies(only_first), listing).parts
    return [np.frombuffer(workspace.store.get(part.data), _REPLY) for part in parts]


def _find_related(replies: list[Any]) -> list[_Chain]:
    """Return, in source order, the records that are continued and all that share a reply with those."""
    every = np.concatenate([np.empty(0, _REPLY), *replies])
    ends = np.intersect1d(every["key"][every["is_last"]], every["key"][~every["is_last"]])
    if not len(ends):
        return []

    def select(rows: Any, is_wanted: Any) -> Any:
        return rows[np.isin(rows["record"], rows["record"][is_wanted])]

    continued = [select(rows, rows["is_last"] & _is_among(rows["key"], ends)) for rows in replies]
    repeated = np.unique(np.concatenate(continued)["key"])
    chains = []
    for part, rows in enumerate(replies):
        rows = select(rows, _is_among(rows["key"], repeated))
        for each in np.split(rows, np.flatnonzero(rows["is_last"]) + 1)[:-1]:
            keys, reasoning, weights = (each[name].tolist() for name in ("key", "reasoning", "weight"))
            chains.append(_Chain(part, int(each["record"][0]), keys, reasoning, weights, list(weights)))
    return chains


def _is_among(keys: Any, sorted_keys: Any) -> Any:
    return sorted_keys[np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)] == keys


def _find_repeated(chains: list[_Chain]) -> set[int]:
    """Return the keys of the replies of the continued records."""
    inner_keys = {key for chain in chains for key in chain.keys[:-1]}
    return {key for chain in chains if chain.keys[-1] in inner_keys for key in chain.keys}


def _merge_into_longest(chains: list[_Chain], *, is_log: bool) -> None:
    """Drop each continued record, and give its weights to the longest that goes on from it.

    Outside a log of requests, a record that masks a reply is taken to mean it, and is given none.
    """
    hosts: dict[tuple[int, int], _Chain] = {}  # by reply, the longest record that goes on from it
    for chain in sorted(chains, key=lambda chain: -len(chain.keys)):
        host = hosts.get((chain.keys[-1], chain.reasoning[-1]))
        trained = [index for index, weight in enumerate(chain.weights) if weight]
        if host and (is_log or all(host.weights[index] for index in trained)):
            for index in trained:
                host.new_weights[index] = host.new_weights[index] or chain.weights[index]
            chain.new_weights = []
        else:
            for reply in zip(chain.keys[:-1], chain.reasoning, strict=False):
                hosts.setdefault(reply, chain)


def _mask_repeated(chains: list[_Chain], repeated: set[int]) -> None:
    """Leave each repeated reply to the shortest record that trains it. Every record keeps its last reply."""
    trained_keys = set()
    for chain in sorted(chains, key=lambda chain: len(chain.keys)):
        last_trained = max((index for index, weight in enumerate(chain.new_weights) if weight), default=-1)
        for index, (key, weight) in enumerate(zip(chain.keys, chain.new_weights, strict=False)):
            if key in trained_keys and index < last_trained:
                chain.new_weights[index] = 0.0
            elif weight and key in repeated:
                trained_keys.add(key)
