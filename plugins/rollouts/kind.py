"""The rollouts kind: from a raw trajectory to the rows of a shard."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from msgspec import structs
from numpy.typing import NDArray

from headrace.plans.batch import Collator
from headrace.plugin import Guess, Invalid, Notes, Peek, Tokenized, View
from headrace.plugin.examples import Example
from headrace.plugin.kind import Dialogue
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.dialogue import to_dialogue
from headrace.plugins.chat.examples import ReplyingKind
from headrace.plugins.chat.options import apply_options
from headrace.plugins.chat.truncation import ReplyTokens, Truncation, locate_replies, truncate
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import RawRecord
from headrace.plugins.guessing import guess_fields, try_parse
from headrace.plugins.language.sequences import concat_ranges
from headrace.plugins.rollouts import layouts
from headrace.plugins.rollouts.advantages import assign_advantages
from headrace.plugins.rollouts.alignment import restore_sampled_tokens
from headrace.plugins.rollouts.records import Episode, Reply, Thread, Trajectory
from headrace.plugins.rollouts.settings import RolloutOptions, RolloutSettings
from headrace.shards.groups import GroupReader
from headrace.shards.shard import build_list_column
from headrace.tokenizer.token_bytes import load_token_bytes

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry
    from headrace.plans.plan import Row
    from headrace.shards.candidates import Candidates

# What a row of a shard has beside the columns of a chat and the sampler's `logprobs`.
_COLUMNS = {
    # The record's `Outcome`
    "reward": pa.float64(),
    "group_rewards": pa.list_(pa.float64()),
    "now": pa.int64(),  # `Outcome.global_step`
    "reference": pa.large_string(),  # `Outcome.scorer_record`
    # How many of the row's images stand before its first reply
    "prompt_images": pa.uint32(),
    # For each reply: its span of the row's tokens, `Reply.advantage` and `Reply.step`
    "starts": pa.list_(pa.uint32()),
    "ends": pa.list_(pa.uint32()),
    "own_advantages": pa.list_(pa.float64()),
    "steps": pa.list_(pa.int64()),
}


class Rollouts(ReplyingKind[Trajectory, Episode]):
    """Scored agent trajectories. Trains a chat model by policy gradient."""

    Settings = RolloutSettings
    Options = RolloutOptions
    variants: ClassVar[Mapping[str, str]] = {"sample": "prompts"}
    record_type = Trajectory
    sample_type = Episode
    objective = "grpo"
    batch_keys = frozenset({"labels", "advantages"})
    dedup = "none"  # repeated trajectories belong in their group's mean

    @classmethod
    def parse(cls, raw: object, options: RolloutOptions, notes: Notes) -> Trajectory:
        """Return the record with the threads that have a reply to train, or else with its first prompt."""
        with RawRecord(raw, options.fields, notes, has_group=True) as raw_record:
            record = layouts.parse_record(raw_record, options.call_statuses, notes)
        for thread in record.threads:
            length = len(thread.conversation.messages)
            apply_options(thread.conversation, options, notes)
            shift = len(thread.conversation.messages) - length  # by a system prompt that is added or removed
            thread.replies = {index + shift: reply for index, reply in thread.replies.items()}
            _validate_thread(thread, notes)
        record.threads = [thread for thread in record.threads if thread.replies] or record.threads[:1]
        return record

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Recognise conversations that have a reward, also under the usual other names of their keys."""
        likely_messages = guess_fields(peek, messages=("traj", "trajectory", "conversations"))
        for messages in ({}, likely_messages):
            fields = messages | guess_fields(peek, group=("group_id", "task_id", "prompt_id", "problem_id"))
            records = [
                record for record in try_parse(cls, peek, fields=fields) if cls.score(record) is not None
            ]
            if guess := cls.build_guess(4, peek, records, fields):
                return guess
        return None

    @classmethod
    def conversations(cls, record: Trajectory) -> Sequence[Conversation]:
        return [thread.conversation for thread in record.threads]

    @classmethod
    def split_key(cls, record: Trajectory) -> bytes:
        """Return the record's group, so that a group is held out whole. `select` groups rewards by it too."""
        return record.group

    @classmethod
    def dialogue(cls, record: Trajectory) -> Dialogue:
        """Count only the user's turns before the first reply as prompts, so that a group has one topic."""
        conversation, replies = record.threads[0].conversation, record.threads[0].replies
        dialogue = to_dialogue(conversation.messages, conversation.tools, min(replies, default=None))
        return dialogue._replace(has_derived_key=not layouts.has_named_group(record))

    @classmethod
    def score(cls, record: Trajectory) -> float | None:
        """Return the reward that counts in the group's baseline. A record without a reply has none."""
        return record.outcome.reward if record.threads[0].replies else None

    @classmethod
    def select(cls, settings: RolloutSettings, parts: Iterable[Candidates]) -> list[Candidates]:
        """Compute the advantages and filter by them. A group may span parts, so all are read first."""
        parts = list(parts)
        assign_advantages(settings, parts)
        return parts

    def convert(self, record: Trajectory, notes: Notes) -> list[Episode]:
        """Render each thread with the chat template."""
        return [
            Episode(self.render(thread.conversation, notes), list(thread.replies.values()), record.outcome)
            for thread in record.threads
        ]

    def tokenize(self, samples: list[Episode], notes: Notes, *, exact: bool) -> Tokenized:
        """Tokenize as the chat kind does, but with the sampler's own tokens, and add the rollout columns."""
        texts = [text for sample in samples for text in sample.sequences]
        sample_indices = np.repeat(np.arange(len(samples)), [len(sample.sequences) for sample in samples])
        replies: list[Reply | None] = []  # one for each span
        for sample in samples:
            replies += sample.replies or [None]  # a prompt without a reply is rendered as one span
        spans = locate_replies(self.encoder, self.encode([text.text for text in texts], exact=exact), texts)
        token_bytes = load_token_bytes(self.store, self.encoder.vocabulary.definition)
        spans, logprobs = restore_sampled_tokens(spans, replies, token_bytes, notes)
        fit_result = truncate(spans, sample_indices, self.capacity, self.options.overlong, notes)
        sequences = fit_result.sequences

        rows = _build_rows(samples, replies, spans, fit_result)
        columns = {name: pa.array([row[name] for row in rows], dtype) for name, dtype in _COLUMNS.items()}
        # A part without any logprob stores empty lists, rather than a NaN for every token.
        lengths = sequences.lengths if np.isfinite(logprobs).any() else np.zeros_like(sequences.lengths)
        logprobs = logprobs[concat_ranges(spans.encoded.offsets[fit_result.rows], lengths)]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        columns["logprobs"] = build_list_column(logprobs, offsets)
        return sequences.to_tokenized(fit_result.drops, spans.encoded.has_mismatch, columns)

    def make_examples(self, record_id: str, record: Trajectory, raw: object) -> Iterator[Example]:
        """Yield only the first prompt, and no reference: later ones follow from what a sampler has said."""
        values = json.loads(record.outcome.scorer_record)
        if example := next(self.iter_examples(record_id, record.threads[0].conversation, values), None):
            yield structs.replace(example, reference="", reference_tokens=0)

    def read_shard_examples(self, source: SourceEntry) -> Iterator[Example]:
        """Yield what precedes each held-out record's first reply, with its `Outcome.scorer_record`."""
        for group in source.held_out:
            for shard, rows in GroupReader(self.store, group).iter_shards():
                records = shard.column("record")
                for row in rows.tolist():
                    if row and records[row] == records[row - 1]:  # not the record's first row
                        continue
                    prompt_length = next(iter(shard.tokens("starts", row)), None)  # None if there is no reply
                    yield Example(
                        shard.value("record_id", row).hex(),
                        shard.tokens("input_ids", row)[:prompt_length].tolist(),
                        shard.strings("images", row)[: shard.value("prompt_images", row)],
                        shard.value("reference", row),
                    )

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.rollouts.collate import collate  # imports torch, which pool workers avoid

        return partial(collate, collate_chat=super().collator(manifest))

    def show(self, source: SourceEntry, row: Row) -> View:
        """Show the sample as a chat, with its reward, its advantages and the sampler's logprobs."""
        view = super().show(source, row)
        ((shard, index),) = row.samples
        reward = shard.value("reward", index)
        (all_advantages,) = row.index_values("advantages")
        advantages = all_advantages[np.isfinite(all_advantages)].tolist()
        sampler_logprobs = shard.tokens("logprobs", index)
        logprobs = None
        if len(sampler_logprobs):
            logprobs = [None if np.isnan(x) else x for x in sampler_logprobs[self.loss_mask(row)].tolist()]
        advantages_text = ", ".join(f"{advantage:+.3g}" for advantage in advantages) or "none"
        heading = f"reward {reward}, advantages {advantages_text}\n"
        fields = {"reward": reward, "advantages": advantages, "logprobs": logprobs}
        return View([(heading, False), *view.segments], view.fields | fields)

    def loss_mask(self, row: Row) -> NDArray[np.bool_]:
        """Return whether each token is trained. Those of a reply that a filter left out are not."""
        mask = super().loss_mask(row)
        ((shard, index),) = row.samples
        bounds = shard.tokens("starts", index), shard.tokens("ends", index)
        for advantage, start, end in zip(row.index_values("advantages")[0], *bounds, strict=True):
            mask[start:end] &= np.isfinite(advantage)
        return mask


def _validate_thread(thread: Thread, notes: Notes) -> None:
    """Validate a thread's conversation in place, and keep only the replies that are still trained.

    A thread with nothing to train on is cut back to its first prompt, which a scorer can still use.
    """
    messages = thread.conversation.messages
    try:
        validate(thread.conversation, notes)
    except Invalid as error:
        del messages[min(thread.replies, default=len(messages)) :]
        if error.reason != "nothing to train on" or not any(message.content.strip() for message in messages):
            raise
    thread.replies = {index: thread.replies[index] for index in thread.conversation.reply_indices()}


def _build_rows(
    samples: list[Episode], replies: list[Reply | None], spans: ReplyTokens, fit_result: Truncation
) -> list[dict[str, Any]]:
    """Return the values of `_COLUMNS` for each sequence that was kept. `replies` is parallel to `spans`."""
    first_spans = np.searchsorted(spans.sequence_indices, fit_result.rows).tolist()
    rows = []
    for sample_index, text_index, first_span, span_count in zip(
        fit_result.sequences.samples, fit_result.rows, first_spans, fit_result.reply_counts, strict=True
    ):
        outcome = samples[sample_index].outcome
        row_replies = [reply for reply in replies[first_span : first_span + span_count] if reply]
        row_spans = slice(first_span, first_span + len(row_replies))
        offset = spans.encoded.offsets[text_index]
        images_by_reply = spans.images[text_index]
        rows.append(
            {
                "reward": outcome.reward,
                "group_rewards": outcome.group_rewards,
                "now": outcome.global_step,
                "reference": outcome.scorer_record,
                "prompt_images": len(images_by_reply[0]) if images_by_reply else 0,
                "starts": (spans.starts[row_spans] - offset).tolist(),
                "ends": (spans.ends[row_spans] - offset).tolist(),
                "own_advantages": [reply.advantage for reply in row_replies],
                "steps": [reply.step for reply in row_replies],
            }
        )
    return rows
