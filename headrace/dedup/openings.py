"""Finds the topic of each conversation of a job, from the user's turns.

The turns of all conversations form a trie, in which a *node* is the hash of the first few turns. A
conversation's topic is its first node. So its earlier requests, other answers to its prompt, and its copy
under a new system prompt all have its topic. Two exceptions keep unrelated conversations apart:

- A node is *common* if conversations go on from it in many different ways, as they do from "Hi" or from a
  fixed list of examples. The topic is then the first node after the last common one.
- A first turn is *contextual* if it comes with many system prompts that few other turns have, as "Summarise
  this" does when the system prompt holds the text. The system prompt is then part of every node. A short
  first turn with many different sequels is taken for a greeting instead, under a system prompt that changes
  with each request.

Both rules count and do not take shares, so new data seldom moves a record.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.plugin.kind import Dialogue
from headrace.shards.parts import RecordIndex
from headrace.shards.topics import Keys, Topics, concat_keys, to_keys
from headrace.store.hashing import digest, fingerprint
from headrace.store.spill import NUM_PARTITIONS, Rows, Spill

_MANY = 20
_MANY_IF_SHORT = 4
"""An opening as short as a greeting is common sooner, since it can hardly be what conversations are about."""
_MAX_SHORT_CHARS = 24
_MAX_TURNS = 32
"""Later turns are not nodes. A log with a record for each request would make their number quadratic."""

_CACHE_VERSION = 1
"""Raise it when a change to `TopicFinder.find_topics` changes its result."""

_SHORT_BIT = 1 << 63
_MIX = np.uint64(0x9E3779B97F4A7C15)
_EDGE = np.dtype([("partition", "u1"), ("parent", "<u8"), ("child", "<u8")])


class Openings(Struct):
    """The hashed conversations of one part. But for `nodes`, each field has an entry for every record."""

    nodes: bytes
    """All nodes, record after record, as uint64. The top bit is set if the turns so far are short."""
    counts: bytes
    """The number of the record's nodes, as uint8. It is 0 for a record that is no conversation."""
    contexts: bytes
    """The hash of its system prompt and tools, as uint64, or 0 if it has none."""
    rests: bytes
    """The hash of its replies, and of the turns that are not nodes, as uint64."""
    is_named: bytes
    """Whether its data names its group."""

    @property
    def has_contexts(self) -> bool:
        return bool(np.frombuffer(self.contexts, "<u8").any())

    @property
    def has_sequels(self) -> bool:
        """Whether any conversation has a second turn."""
        return bool((np.frombuffer(self.counts, np.uint8) > 1).any())


def hash_openings(dialogues: Sequence[Dialogue | None], record_index: RecordIndex) -> Openings:
    """Hash a part's conversations, one for each record. Letter case and spacing in a prompt are ignored."""
    nodes: list[int] = []
    counts = bytearray(len(dialogues))
    contexts, rests = [0] * len(dialogues), [0] * len(dialogues)
    is_named = to_keys(record_index.split_keys) != to_keys(record_index.identities)
    for record, dialogue in enumerate(dialogues):
        if dialogue is None:
            continue
        prompts = dialogue.prompts or [dialogue.context]
        node = chars = 0
        for prompt in prompts[:_MAX_TURNS]:
            text = " ".join(prompt.lower().split())
            chars += len(text)
            node = _hash(f"{node}{text}") | _SHORT_BIT * (chars <= _MAX_SHORT_CHARS)
            nodes.append(node)
            counts[record] += 1
        if dialogue.context:
            contexts[record] = _hash(dialogue.context)
        rests[record] = _hash("\0".join(["", *prompts[_MAX_TURNS:], *dialogue.replies]))
        if dialogue.has_derived_key:
            is_named[record] = False
    return Openings(
        np.array(nodes, "<u8").tobytes(),
        bytes(counts),
        np.array(contexts, "<u8").tobytes(),
        np.array(rests, "<u8").tobytes(),
        is_named.tobytes(),
    )


class _Paths:
    """The nodes of one part's conversations, as arrays. The conversations are numbered from 0."""

    def __init__(self, openings: Openings, contextual_turns: Keys) -> None:
        all_counts = np.frombuffer(openings.counts, np.uint8).astype(np.intp)
        self.records = np.flatnonzero(all_counts)
        """The record of each conversation."""
        self.counts = all_counts[self.records]
        self.starts = np.cumsum(self.counts) - self.counts
        """Where each conversation starts in `nodes`."""
        self.contexts = np.frombuffer(openings.contexts, "<u8")[self.records]
        nodes = np.frombuffer(openings.nodes, "<u8")
        is_contextual = np.isin(nodes[self.starts], contextual_turns)
        self.nodes: Keys = nodes ^ np.repeat(self.contexts * is_contextual, self.counts)

    def context_edges(self) -> Rows:
        """Return an edge from each system prompt to the first turn that it comes with."""
        has_context = self.contexts != 0
        contexts = self.contexts[has_context]
        return _make_edges(contexts, contexts, self.nodes[self.starts][has_context])

    def turn_edges(self) -> Rows:
        """Return an edge from each node to the next. All edges of one trie fall in one partition."""
        children = np.delete(np.arange(len(self.nodes)), self.starts)
        roots = np.repeat(self.nodes[self.starts], self.counts)
        return _make_edges(roots[children], self.nodes[children - 1], self.nodes[children])


class TopicFinder:
    """Counts the openings of all parts, and then gives the topics of each part.

    `load_parts` is called several times. The counts spill to `scratch`, so only the common nodes must fit in
    memory.
    """

    def __init__(self, scratch: Path, load_parts: Callable[[], Iterable[Openings]]) -> None:
        self._scratch = scratch
        no_turns = concat_keys([])

        def iter_turn_edges(contextual_turns: Keys) -> Iterator[Rows]:
            return (_Paths(part, contextual_turns).turn_edges() for part in load_parts() if part.has_sequels)

        context_edges = (_Paths(part, no_turns).context_edges() for part in load_parts() if part.has_contexts)
        reversed_edges = map(_reverse_rare, self._iter_partitions(context_edges))
        self._contextual_turns = self._find_many_children(reversed_edges)
        short_turns = self._contextual_turns[self._contextual_turns >= _SHORT_BIT]
        if len(short_turns):
            sequels = (edges[np.isin(edges["parent"], short_turns)] for edges in iter_turn_edges(no_turns))
            self._contextual_turns = np.setdiff1d(self._contextual_turns, self._find_many_children(sequels))
        turn_edges = iter_turn_edges(self._contextual_turns)
        self._common_nodes = concat_keys(list(map(_find_common, self._iter_partitions(turn_edges))))
        found = (np.sort(nodes).tobytes() for nodes in (self._contextual_turns, self._common_nodes))
        self.cache_key = (_CACHE_VERSION, *map(digest, found))
        """All that `find_topics` depends on besides its arguments."""

    def find_topics(self, openings: Openings, record_index: RecordIndex) -> Topics:
        """Return the topics of one part. A record that is no conversation keeps its split key."""
        paths = _Paths(openings, self._contextual_turns)
        # The common nodes of a conversation are its first ones, so their number is the depth of its topic.
        is_common = np.isin(paths.nodes, self._common_nodes)
        conversations = np.repeat(np.arange(len(paths.counts)), paths.counts)
        depths = np.bincount(conversations[is_common], minlength=len(paths.counts))
        last_nodes = paths.starts + paths.counts - 1

        identities, split_keys = to_keys(record_index.identities), to_keys(record_index.split_keys)
        by_prompts, contents, is_shared = (
            split_keys.copy(),
            identities.copy(),
            np.zeros(len(identities), bool),
        )
        by_prompts[paths.records] = paths.nodes[np.minimum(paths.starts + depths, last_nodes)]
        contents[paths.records] = (
            paths.nodes[last_nodes] ^ np.frombuffer(openings.rests, "<u8")[paths.records]
        )
        is_shared[paths.records] = depths == paths.counts
        is_named = np.frombuffer(openings.is_named, bool)
        keys = np.where(is_named, split_keys, by_prompts)
        return Topics(identities, keys, by_prompts, contents, is_shared & ~is_named)

    def _find_many_children(self, chunks: Iterable[Rows]) -> Keys:
        """Return the parents that have many distinct edges among `chunks`."""
        return concat_keys([_find_branching(edges, _MANY) for edges in self._iter_partitions(chunks)])

    def _iter_partitions(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        """Yield the distinct edges among `chunks`, a few whole partitions at a time."""
        spill = Spill(self._scratch, _EDGE, lambda edges: edges["partition"])
        for chunk in chunks:
            spill.add(chunk)
        for edges in spill.drain():
            yield edges[np.unique(edges["parent"] * _MIX + edges["child"], return_index=True)[1]]


def _hash(text: str) -> int:
    """Return a 63-bit hash, which leaves room for `_SHORT_BIT`."""
    return int.from_bytes(fingerprint(text.encode())[:8]) >> 1


def _make_edges(partition_keys: Keys, parents: Keys, children: Keys) -> Rows:
    edges = np.empty(len(parents), _EDGE)
    edges["partition"], edges["parent"], edges["child"] = partition_keys % NUM_PARTITIONS, parents, children
    return edges


def _reverse_rare(edges: Rows) -> Rows:
    """Turn round the edges of those system prompts that come with few first turns, and leave out the rest."""
    rare = edges[~np.isin(edges["parent"], _find_branching(edges, _MANY))]
    return _make_edges(rare["child"], rare["child"], rare["parent"])


def _find_branching(edges: Rows, min_children: int) -> Keys:
    """Return the parents that have at least `min_children` of these distinct edges."""
    parents: NDArray[np.uint64]
    parents, counts = np.unique(edges["parent"], return_counts=True)
    return parents[counts >= min_children]


def _find_common(edges: Rows) -> Keys:
    """Return the nodes from which conversations go on in many ways, and all nodes before those."""
    short_edges = edges[edges["parent"] >= _SHORT_BIT]
    found = np.union1d(_find_branching(edges, _MANY), _find_branching(short_edges, _MANY_IF_SHORT))
    common = found
    while len(found):
        found = np.setdiff1d(edges["parent"][np.isin(edges["child"], found)], common)
        common = np.union1d(common, found)
    return common
