"""The rollouts kind."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.plans.batch import Collator
from headrace.plugin import Guess, Invalid, Notes, Peek, Tokenized, View
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.fitting import Fitted, Marked, fit, locate, with_images
from headrace.plugins.chat.masks import Masked
from headrace.plugins.chat.rendering import RenderingKind, leave_out
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import as_record
from headrace.plugins.guessing import likely_fields, parsed
from headrace.plugins.language.sequences import ranges
from headrace.plugins.rollouts import advantages, layouts
from headrace.plugins.rollouts.records import Episode, Reply, Thread, Trajectory
from headrace.plugins.rollouts.sampled import with_sampled
from headrace.plugins.rollouts.settings import RolloutOptions, RolloutSettings
from headrace.shards.shard import token_column
from headrace.tokenizer.token_bytes import load_token_bytes

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry
    from headrace.plans.plan import Row
    from headrace.shards.candidates import Candidates

_COLUMNS = {
    "reward": pa.float64(),
    "group_rewards": pa.list_(pa.float64()),
    "now": pa.int64(),
    "reference": pa.large_string(),
    "prompt_images": pa.uint32(),
    "starts": pa.list_(pa.uint32()),
    "ends": pa.list_(pa.uint32()),
    "own_advantages": pa.list_(pa.float64()),
    "steps": pa.list_(pa.int64()),
}


class Rollouts(RenderingKind[Trajectory, Episode]):
    """Scored agent trajectories. Trains a chat model by policy gradient."""

    Settings = RolloutSettings
    Options = RolloutOptions
    record_type = Trajectory
    sample_type = Episode
    objective = "grpo"
    batch_keys = frozenset({"labels", "advantages"})
    dedup = "none"  # repeats belong to a group's mean

    @classmethod
    def parse(cls, raw: object, options: RolloutOptions, notes: Notes) -> Trajectory:
        record = layouts.parse_record(as_record(raw, options.fields, notes), options.call_statuses, notes)
        for thread in record.threads:
            leave_out(thread.conversation, options, notes)
            _validate(thread, notes)
        record.threads = [thread for thread in record.threads if thread.replies] or record.threads[:1]
        return record

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        named = likely_fields(peek, messages=("traj", "trajectory", "conversations"))
        for messages in ({}, named):
            fields = messages | likely_fields(peek, group=("group_id", "task_id", "prompt_id", "problem_id"))
            scored = [record for record in parsed(cls, peek, fields=fields) if cls.score(record) is not None]
            if guess := cls.guess(4, peek, scored, fields):
                return guess
        return None

    @classmethod
    def conversations(cls, record: Trajectory) -> Sequence[Conversation]:
        return [thread.conversation for thread in record.threads]

    @classmethod
    def split_key(cls, record: Trajectory) -> bytes:
        return record.group

    @classmethod
    def score(cls, record: Trajectory) -> float | None:
        return record.outcome.reward if record.threads[0].replies else None

    @classmethod
    def select(cls, settings: RolloutSettings, parts: Iterable[Candidates]) -> list[Candidates]:
        parts = list(parts)
        advantages.select(settings, parts)
        return parts

    def convert(self, record: Trajectory, notes: Notes) -> list[Episode]:
        return [
            Episode(self.render(thread.conversation, notes), list(thread.replies.values()), record.outcome)
            for thread in record.threads
        ]

    def tokenize(self, samples: list[Episode], notes: Notes, *, exact: bool) -> Tokenized:
        masked = [each for sample in samples for each in sample.sequences]
        owners = np.repeat(np.arange(len(samples)), [len(sample.sequences) for sample in samples])
        replies: list[Reply | None] = [reply for sample in samples for reply in sample.replies or [None]]  # type: ignore[list-item]
        marked = locate(self.encoder, self.encode([each.text for each in masked], exact=exact), masked)
        spellings = load_token_bytes(self.store, self.encoder.vocabulary.definition)
        marked, logprobs = with_sampled(marked, replies, spellings, notes)
        fitted = fit(marked, owners, self.capacity, self.options.overlong, notes)
        sequences = replace(fitted.sequences, images=with_images(fitted, masked))
        result = sequences.tokenized(fitted.drops, marked.encoded.suspect)

        rows = pa.Table.from_pylist(_rows(samples, replies, masked, marked, fitted), pa.schema(_COLUMNS))
        sizes = sequences.lengths * bool(np.isfinite(logprobs).any())  # without any, the lists are empty
        kept = logprobs[ranges(marked.encoded.offsets[fitted.rows], sizes)]
        rows = rows.append_column("logprobs", token_column(kept, np.concatenate([[0], np.cumsum(sizes)])))
        for name in rows.column_names:
            result.table = result.table.append_column(name, rows[name])
        return result

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.rollouts.collate import collate  # pool workers do without torch

        return partial(collate, packed=super().collator(manifest))

    def show(self, source: SourceEntry, row: Row) -> View:
        view, ((shard, index),) = super().show(source, row), row.samples
        (each,), reward = row.index_values("advantages"), shard.value("reward", index)
        shown = each[np.isfinite(each)].tolist()
        sampled = shard.tokens("logprobs", index)
        logprobs = (
            [None if np.isnan(x) else x for x in sampled[self.trained(row)].tolist()]
            if len(sampled)
            else None
        )
        head = (
            f"reward {reward}, advantages {', '.join(f'{advantage:+.3g}' for advantage in shown) or 'none'}\n"
        )
        fields = {"reward": reward, "advantages": shown, "logprobs": logprobs}
        return View([(head, False), *view.segments], view.fields | fields)

    def trained(self, row: Row) -> NDArray[np.bool_]:
        trained, ((shard, index),) = super().trained(row), row.samples
        spans = shard.tokens("starts", index), shard.tokens("ends", index)
        for advantage, start, end in zip(row.index_values("advantages")[0], *spans, strict=True):
            trained[start:end] &= np.isfinite(advantage)
        return trained


def _validate(thread: Thread, notes: Notes) -> None:
    """A thread in which nothing was generated keeps its first prompt, which a scorer can still use."""
    messages = thread.conversation.messages
    try:
        validate(thread.conversation, notes)
    except Invalid as why:
        del messages[min(thread.replies, default=len(messages)) :]
        if why.reason != "nothing to train on" or not any(message.content.strip() for message in messages):
            raise
    thread.replies = {place: thread.replies[place] for place in thread.conversation.replies()}


def _rows(
    samples: list[Episode], replies: list[Reply | None], masked: list[Masked], marked: Marked, fitted: Fitted
) -> list[dict[str, Any]]:
    firsts = np.searchsorted(marked.owners, fitted.rows).tolist()
    rows = []
    for sample, row, first, count in zip(
        fitted.sequences.samples, fitted.rows, firsts, fitted.replies, strict=True
    ):
        own = [reply for reply in replies[first : first + count] if reply]
        outcome, spans, offset = (
            samples[sample].outcome,
            slice(first, first + len(own)),
            marked.encoded.offsets[row],
        )
        rows.append(
            {name: getattr(outcome, name) for name in outcome.__struct_fields__}
            | {
                "starts": (marked.starts[spans] - offset).tolist(),
                "ends": (marked.ends[spans] - offset).tolist(),
            }
            | {"prompt_images": len(next(iter(masked[row].images), []))}
            | {"own_advantages": [reply.advantage for reply in own], "steps": [reply.step for reply in own]}
        )
    return rows
