"""The preference kind: from a raw record of feedback to the rows of a shard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from headrace.plans.batch import Collator
from headrace.plugin import Drop, Guess, Notes, Peek, Tokenized, View
from headrace.plugin.examples import Example
from headrace.plugin.kind import Dialogue
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.dialogue import to_dialogue
from headrace.plugins.chat.examples import ReplyingKind
from headrace.plugins.chat.layouts import collect_scorer_values
from headrace.plugins.chat.masks import MaskedText
from headrace.plugins.chat.options import apply_options
from headrace.plugins.chat.truncation import locate_replies, truncate
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import RawRecord, read_group
from headrace.plugins.guessing import try_parse
from headrace.plugins.preference import layouts, ratings
from headrace.plugins.preference.comparisons import identify_messages
from headrace.plugins.preference.records import Feedback, RenderedComparison
from headrace.plugins.preference.rows import build_rows, read_sequences
from headrace.plugins.preference.settings import PreferenceOptions
from headrace.plugins.preference.verdicts import check_verdicts
from headrace.shards.accounting import DUPLICATE
from headrace.shards.groups import GroupReader
from headrace.steps.stage import Stage

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry
    from headrace.plans.plan import Row
    from headrace.shards.accounting import Account
    from headrace.shards.parts import Listing


class Preference(ReplyingKind[Feedback, RenderedComparison]):
    """Chosen and rejected replies, ratings and thumbs. Trains a chat model to prefer the better reply."""

    Options = PreferenceOptions
    record_type = Feedback
    sample_type = RenderedComparison
    objective = "dpo"
    batch_keys = frozenset({"is_chosen"})
    yields_in_mixtures = True

    @property
    def capacity(self) -> int:
        """Twice `seq_len`, so that a row holds any pair whose conversations each fit."""
        return 2 * self.seq_len

    @classmethod
    def parse(cls, raw: object, options: PreferenceOptions, notes: Notes) -> Feedback:
        with RawRecord(raw, options.fields, notes) as raw_record:
            record = layouts.parse_record(raw_record, notes)
        record.has_named_group = read_group(raw, options.fields, Notes()) is not None
        length = len(record.conversations[0].messages)
        for conversation in record.conversations:
            apply_options(conversation, options, notes)
        record.prompt_length += len(record.conversations[0].messages) - length  # by a new system prompt
        cls.check_rewritten(record, notes)
        notes[ratings.WITH_RATINGS] += record.rating is not None
        return record

    @classmethod
    def check_rewritten(cls, record: Feedback, notes: Notes) -> None:
        for conversation in record.conversations:
            validate(conversation, notes)
            for message in conversation.messages:
                if message.is_trained and message.weight != 1:
                    notes["replies whose weight is not used, since a preference loss has none"] += 1
                    message.weight = 1.0

    @classmethod
    def check(cls, options: Any, account: Account) -> None:
        super().check(options, account)
        check_verdicts(account)

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Recognise pairs, thumbs of both sorts, and ratings if they are of the same prompts."""
        records = try_parse(cls, peek)
        comparisons = {
            (chosen is None, rejected is None) for each in records for chosen, rejected in each.comparisons
        }
        rated = [record for record in records if record.rating is not None]
        prompts = set(map(cls.split_key, rated))
        has_ratings = len({(cls.split_key(each), each.rating) for each in rated}) >= 1.5 * len(prompts) > 0
        has_thumbs = {(True, False), (False, True)} <= comparisons
        if not (has_ratings or has_thumbs or (False, False) in comparisons):
            return None
        guess = cls.build_guess(3, peek, records, {})
        if guess is None:
            return None
        remark = "it holds feedback on replies. `--kind chat` would train on replies by imitation."
        return replace(
            guess, job={"train": {"objective": "kto"}} if has_thumbs else {}, remark=remark, epochs=2
        )

    @classmethod
    def stages(cls, settings: Any, options: Any, listing: Listing) -> list[Stage]:
        has_ratings = any(ratings.WITH_RATINGS in part.notes for part in listing.parts)
        pairing = (
            [Stage("ratings", "augment", ratings.pair_ratings, changes_identities=True)]
            if has_ratings
            else []
        )
        return super().stages(settings, options, listing) + pairing

    @classmethod
    def conversations(cls, record: Feedback) -> Sequence[Conversation]:
        return record.conversations

    @classmethod
    def identity(cls, record: Feedback) -> bytes:
        return super().identity(structs.replace(record, has_named_group=False))

    @classmethod
    def split_key(cls, record: Feedback) -> bytes:
        """Return the prompt, so that all feedback on it stays in one split."""
        first = record.conversations[0]
        return msgspec.msgpack.encode(
            [first.tools, identify_messages(first.messages[: record.prompt_length])]
        )

    @classmethod
    def named_group(cls, raw: object, options: PreferenceOptions, notes: Notes) -> bytes | None:
        return read_group(raw, options.fields, notes)

    @classmethod
    def dialogue(cls, record: Feedback) -> Dialogue:
        whole = _merge(record)
        dialogue = to_dialogue(whole.messages, whole.tools, record.prompt_length)
        return dialogue._replace(has_derived_key=not record.has_named_group)

    @classmethod
    def prose(cls, record: Feedback, notes: Notes) -> str:
        """Count the prompt once, or it would make the pairs of a long prompt near duplicates."""
        return super().prose(structs.replace(record, conversations=[_merge(record)]), notes)

    def convert(self, record: Feedback, notes: Notes) -> list[RenderedComparison]:
        if not record.comparisons:
            if record.pairing == "duplicate":
                raise Drop(DUPLICATE, "an earlier record gives the same reply the same rating")
            if record.pairing == "later":
                raise Drop("paired by a later record", "that one trains its reply")
            raise Drop(
                "nothing to compare",
                "no other reply to its prompt has another rating. For a thumb, set `fields: {label: KEY}`",
            )
        texts: dict[int | None, list[MaskedText]] = {None: []}
        texts.update((number, self.render(each, notes)) for number, each in enumerate(record.conversations))
        return [RenderedComparison(texts[chosen], texts[rejected]) for chosen, rejected in record.comparisons]

    def tokenize(self, samples: list[RenderedComparison], notes: Notes, *, exact: bool) -> Tokenized:
        """Tokenize as the chat kind does, but cut nothing: that could remove what the verdict was about."""
        texts = [text for sample in samples for text in (*sample.chosen, *sample.rejected)]
        counts = [len(sample.chosen) + len(sample.rejected) for sample in samples]
        encoded = self.encode([text.text for text in texts], exact=exact)
        fitted = truncate(
            locate_replies(self.encoder, encoded, texts),
            np.repeat(np.arange(len(samples)), counts),
            self.seq_len,
            "error" if self.options.overlong == "error" else "drop",
            notes,
        )
        return build_rows(
            samples, fitted.sequences, dict(fitted.drops), self.capacity, has_mismatch=encoded.has_mismatch
        )

    def make_examples(self, record_id: str, record: Feedback, raw: object) -> Iterator[Example]:
        """Yield the prompt. Its reference is the record's best reply, if it has a chosen one."""
        chosen, rejected = ({each[side] for each in record.comparisons} for side in (0, 1))
        best = min((each for each in chosen - rejected if each is not None), default=None)
        values = collect_scorer_values(raw, self.options.fields)
        if example := next(self.iter_examples(record_id, record.conversations[best or 0], values), None):
            yield structs.replace(example, reference="", reference_tokens=0) if best is None else example

    def read_shard_examples(self, source: SourceEntry) -> Iterator[Example]:
        for group in source.held_out:
            for shard, rows in GroupReader(self.store, group).iter_shards():
                for row in rows.tolist():
                    first = read_sequences(shard, row)[0]
                    prompt_ids = first.ids[: first.reply_start].tolist()
                    yield Example(shard.value("record_id", row).hex(), prompt_ids, first.prompt_images, "{}")

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.preference.collate import collate  # imports torch, which pool workers avoid

        return partial(
            collate, store=self.store, capacity=self.capacity, pad_token_id=self.encoder.vocabulary.pad
        )

    def lengths(self, source: SourceEntry) -> NDArray[np.int64]:
        """Count each sample by its longest sequence, which is what `seq_len` limits."""
        return self.count_lengths(source, "longest")

    def show(self, source: SourceEntry, row: Row) -> View:
        """Show the chosen conversation and then the rejected one, each under a heading."""
        ((shard, index),) = row.samples
        view = super().show(source, row)
        segments: list[tuple[str, bool]] = []
        spans: dict[str, list[str]] = {"chosen": [], "rejected": []}
        for sequence in read_sequences(shard, index):
            side = "chosen" if sequence.is_chosen else "rejected"
            own = self.decode_segments(sequence.ids.tolist(), sequence.is_target)
            segments += [("\n" * bool(segments) + f"{side}:\n", False), *own]
            spans[side] += [text for text, is_trained in own if is_trained]
        return View(segments, view.fields | spans)


def _merge(record: Feedback) -> Conversation:
    """Return the prompt followed by every reply."""
    first, *others = record.conversations
    replies = (message for each in others for message in each.messages[record.prompt_length :])
    return Conversation([*first.messages, *replies], first.tools)
