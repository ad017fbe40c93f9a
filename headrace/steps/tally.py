"""Counts a source's records while `select` reads them, and checks that the source as a whole is usable."""

import logging
from collections import Counter
from typing import IO, Any

import msgspec

from headrace.errors import JobError
from headrace.job.job import JobSource
from headrace.plugin import Kind
from headrace.settings.where import is_met
from headrace.shards.accounting import (
    HIDDEN,
    MAX_EXAMPLES,
    MIN_INVALID_ALLOWED,
    NOT_CHOSEN,
    ONLY_SEARCHED,
    OVERLAPS_EXCLUDED,
    OVERLAPS_HELD_OUT,
    VALIDATION,
    WITHOUT_KEYS,
    Account,
    DropLine,
    describe_missing_key,
    format_examples,
)
from headrace.shards.candidates import Candidates
from headrace.shards.parts import Listing
from headrace.shards.unread import limit_unread
from headrace.strings.references import conceal

log = logging.getLogger(__name__)


class SourceTally:
    """The running counts of one source's records. Each drop is written to `drops_file`, as JSON Lines."""

    def __init__(self, source: JobSource, listing: Listing, drops_file: IO[bytes]) -> None:
        self.source = source
        self.listing = listing
        self._drops_file = drops_file
        self._read = self._kept = self._held_out = self._invalid = 0
        self._dropped = Counter[str]()
        self._notes = Counter(listing.notes)
        self._drop_examples: list[DropLine] = []
        self._invalid_examples: list[DropLine] = []
        self._is_split_by_hash = True
        """Whether `holdout` alone decides the split, because no record has named its own."""

    def add(self, part: Candidates) -> None:
        """Count the records of a part, and write its drops to the file."""
        drops = [
            DropLine(self.source.name, part.origin(record), drop.reason, conceal(drop.detail), drop.invalid)
            for record, drop in sorted(part.dropped.items())
        ]
        self._drops_file.write(msgspec.json.Encoder().encode_lines(drops))
        invalid = [drop for drop in drops if drop.invalid]
        self._drop_examples = (self._drop_examples + drops)[:MAX_EXAMPLES]
        self._invalid_examples = (self._invalid_examples + invalid)[:MAX_EXAMPLES]
        self._read += len(part.is_kept)
        self._kept += int((part.is_kept & ~part.is_held_out).sum())
        self._held_out += int((part.is_kept & part.is_held_out).sum())
        self._invalid += len(invalid)
        self._dropped.update(drop.reason for drop in drops)
        self._notes += part.notes
        self._notes[VALIDATION] += int((part.is_kept & part.is_validation).sum())
        if part.record_index.sides.strip(b"\0"):
            self._is_split_by_hash = False

    def account(self) -> Account:
        """Return the counts. Raise `JobError` unless read = kept + held out + dropped."""
        if lost := self._read - self._kept - self._held_out - self._dropped.total():
            name, kind = self.source.name, self.source.kind
            raise JobError(f"{name}: the kind '{kind}' left out {lost} records without a reason.")
        shown = {note: count for note, count in self._notes.items() if count and not note.startswith(HIDDEN)}
        notes = limit_unread(shown, [*self.source.ignore, *self.source.where])
        return Account(self._read, self._kept, self._held_out, dict(self._dropped), notes)

    def check(self, kind: type[Kind[Any, Any]]) -> None:
        """Raise `JobError` if the source is unusable, and otherwise warn of any invalid records.

        A source is unusable if `Kind.check` rejects it, if too many records are invalid, or if none is left.
        """
        source = self.source
        summary = f"{source.name}: {self._invalid:,} of {self._read:,} records are invalid"
        examples = format_examples(self._invalid_examples, self._invalid)
        # A queue's content changes by the minute, so one snapshot of it must not fail the job.
        if self.listing.complete and not source.is_leased:
            try:
                self._check_keys()
                kind.check(kind.Options.model_validate(source.options), self.account())
            except JobError as error:
                first_drop = format_examples(self._drop_examples[:1], 1)
                raise JobError(f"{source.name}: {error}{first_drop}") from None
            allowed = max(MIN_INVALID_ALLOWED, source.max_invalid * self._read) if source.max_invalid else 0
            if self._invalid > allowed:
                raise JobError(
                    f"{summary}, more than `max_invalid: {source.max_invalid}` allows. "
                    f"Correct them, or raise that fraction to leave them out.{examples}"
                )
            self._check_not_empty()
        if self._invalid:
            log.warning("%s and are left out:%s", summary, examples)

    def _check_keys(self) -> None:
        """Raise `JobError` if the source's `where` or `fields` names keys that its records do not have."""
        if self.source.has_own_fields and self._notes[WITHOUT_KEYS]:
            raise JobError("`fields` has nothing to map, since MIDI files and collections have no such keys.")
        readable = self.account().count_parsed() + self._dropped[NOT_CHOSEN]
        for path, condition in self.source.where.items():
            # A key that only marks what to leave out, such as `flagged`, may well be in no record yet.
            if self._notes[describe_missing_key(path, "where")] >= readable > 0 and not is_met(
                condition, None
            ):
                raise JobError(f"`where` names '{path}', and no record has that key.")

    def _check_not_empty(self) -> None:
        """Raise `JobError` if no usable record is left. Only warn if decontamination is the main cause."""
        name = self.source.name
        if not self._read:
            raise JobError(f"{name} holds no records.")
        if self._dropped[ONLY_SEARCHED] and not self._kept + self._held_out:  # it serves as a corpus
            return
        dropped = self._dropped.total()
        overlapping = self._dropped[OVERLAPS_EXCLUDED] + self._dropped[OVERLAPS_HELD_OUT]
        if not self._kept and 2 * overlapping > dropped:
            log.warning("%s: %d records overlap test data, and none is left to train on.", name, overlapping)
            return
        has_nothing_to_train = self._is_split_by_hash and self.source.role == "train" and not self._kept
        if (has_nothing_to_train and dropped > self._held_out) or not self._kept + self._held_out:
            subject = "every record that is not held out" if self._held_out else "every record"
            raise JobError(f"{name}: {subject} was dropped.{format_examples(self._drop_examples, dropped)}")
        if has_nothing_to_train:
            raise JobError(
                f"{name}: its {self._held_out} usable records all fall in the held-out split, which "
                "leaves none to train on. Lower `holdout`, cut large documents up with `split_by`, or name "
                "smaller topics with `fields: {group: KEY}`."
            )
