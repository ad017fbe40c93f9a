"""Builds a batch of groups. Every rank describes the whole step, and holds the texts of its own rows."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch

from headrace.plans.batch import Batch
from headrace.plans.plan import Row
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.rows import read_row
from headrace.plugins.retrieval.sampling import Drawer, Drawn


def collate(mine: Sequence[Row], step: Sequence[Row], *, drawer: Drawer) -> Batch:
    groups = [drawer.draw(read_row(*row.samples[0]), row.seed, row.epoch) for row in step]
    starts = [0, *accumulate(group.size for group in groups)]
    own = set(map(id, mine))
    held = [number for number, row in enumerate(step) if id(row) in own]
    texts = [text for number in held for text in drawer.texts(groups[number], step[number].source)]

    width = max((len(group.keys) for group in groups), default=0)
    firsts = [0, *accumulate(len(group.keys) for group in groups)]
    members = [
        [*range(firsts[n], firsts[n + 1]), *[-1] * (width - len(g.keys))] for n, g in enumerate(groups)
    ]
    answers = [[text_key(answer) for answer in group.row.answers] for group in groups]
    # A query's answer is no negative for another row of the same query.
    by_query: dict[str, set[int]] = {}
    for group, keys in zip(groups, answers, strict=True):
        by_query.setdefault(group.row.query, set()).update(keys[:1])
    return {
        "texts": texts,
        "offset": starts[held[0]] if held else 0,
        "total": starts[-1],
        "queries": torch.tensor(starts[:-1]),
        "passages": torch.tensor(
            [starts[n] + 1 + k for n, g in enumerate(groups) for k in range(len(g.keys))]
        ),
        "groups": torch.tensor(members),
        "allowed": _allowed(groups, [group.keys for group in groups], [group.known for group in groups]),
        "teacher": torch.tensor([group.scores + [math.nan] * (width - len(group.keys)) for group in groups]),
        "answers": torch.tensor(
            [starts[n + 1] - len(keys) + k for n, keys in enumerate(answers) for k in range(len(keys))],
            dtype=torch.long,
        ),
        "own_answer": torch.tensor(
            [end - len(k) if k else -1 for end, k in zip(accumulate(map(len, answers)), answers, strict=True)]
        ),
        "allowed_answers": _allowed(groups, answers, [by_query[group.row.query] for group in groups]),
        "denominator": max(len(groups), 1),
        "source": [row.source for row in step],
    }


def _allowed(groups: list[Drawn], keys: list[list[int]], known: list[set[int]]) -> torch.Tensor:
    """[queries, candidates]: what each query is scored against. Its own first candidate is its target."""
    columns: dict[int, list[int]] = {}
    for column, key in enumerate(key for each in keys for key in each):
        columns.setdefault(key, []).append(column)
    allowed = torch.zeros(len(groups), sum(map(len, keys)), dtype=torch.bool)
    start = 0
    for number, (group, own) in enumerate(zip(groups, keys, strict=True)):
        allowed[number, slice(None) if group.row.in_batch else slice(start, start + len(own))] = True
        allowed[number, [column for key in known[number] & columns.keys() for column in columns[key]]] = False
        allowed[number, start : start + min(len(own), 1)] = True
        start += len(own)
    return allowed
