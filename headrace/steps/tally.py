"""Counts a source's records as `select` passes over them, saves the drops, and judges the whole."""

import logging
from collections import Counter
from typing import IO, Any

import msgspec

from headrace.errors import JobError
from headrace.job.job import JobSource
from headrace.plugin import Kind
from headrace.shards.accounting import (
    MAX_EXAMPLES,
    MIN_INVALID_ALLOWED,
    OVERLAPS_EXCLUDED,
    OVERLAPS_HELD_OUT,
    Account,
    DropLine,
    format_examples,
)
from headrace.shards.candidates import Candidates
from headrace.shards.parts import Listing

log = logging.getLogger(__name__)


class Tally:
    def __init__(self, source: JobSource, listing: Listing, drops: IO[bytes]) -> None:
        self.source, self.listing, self._file = source, listing, drops
        self._read = self._kept = self._held_out = self._invalid = 0
        self._dropped, self._notes = Counter[str](), Counter(listing.notes)
        self._first: list[DropLine] = []
        self._first_invalid: list[DropLine] = []
        self._by_hash = True

    def add(self, part: Candidates) -> None:
        lines = [
            DropLine(self.source.name, part.origin(record), drop.reason, drop.detail, drop.invalid)
            for record, drop in sorted(part.dropped.items())
        ]
        self._file.write(msgspec.json.Encoder().encode_lines(lines))
        invalid = [line for line in lines if line.invalid]
        self._first = (self._first + lines)[:MAX_EXAMPLES]
        self._first_invalid = (self._first_invalid + invalid)[:MAX_EXAMPLES]
        self._read += len(part.alive)
        self._kept += int((part.alive & ~part.held).sum())
        self._held_out += int((part.alive & part.held).sum())
        self._invalid += len(invalid)
        self._dropped.update(line.reason for line in lines)
        self._notes += part.notes
        self._by_hash &= not part.record_index.sides.strip(b"\0")

    def account(self) -> Account:
        if lost := self._read - self._kept - self._held_out - self._dropped.total():
            name, kind = self.source.name, self.source.kind
            raise JobError(f"{name}: the kind '{kind}' left out {lost} records without a reason.")
        return Account(self._read, self._kept, self._held_out, dict(self._dropped), dict(+self._notes))

    def check(self, kind: type[Kind[Any, Any]]) -> None:
        source = self.source
        summary = f"{source.name}: {self._invalid:,} of {self._read:,} records are invalid"
        shown = format_examples(self._first_invalid, self._invalid)
        # What waits in a queue changes by the minute, so no moment of it can fail the job.
        if self.listing.complete and not source.is_leased:
            try:
                kind.check(kind.Options.model_validate(source.options), self.account())
            except JobError as error:
                raise JobError(f"{source.name}: {error}{format_examples(self._first[:1], 1)}") from None
            allowed = max(MIN_INVALID_ALLOWED, source.max_invalid * self._read) if source.max_invalid else 0
            if self._invalid > allowed:
                raise JobError(
                    f"{summary}, more than `max_invalid: {source.max_invalid}` allows. "
                    f"Correct them, or raise that share to leave them out.{shown}"
                )
            self._check_what_is_left()
        if self._invalid:
            log.warning("%s and are left out:%s", summary, shown)

    def _check_what_is_left(self) -> None:
        name, dropped = self.source.name, self._dropped.total()
        if not self._read:
            raise JobError(f"{name} holds no records.")
        overlapping = self._dropped[OVERLAPS_EXCLUDED] + self._dropped[OVERLAPS_HELD_OUT]
        if not self._kept and 2 * overlapping > dropped:
            log.warning("%s: %d records overlap test data, and none is left to train on.", name, overlapping)
            return
        untrained = self._by_hash and self.source.role == "train" and not self._kept
        if (untrained and dropped > self._held_out) or not self._kept + self._held_out:
            which = "every record that is not held out" if self._held_out else "every record"
            raise JobError(f"{name}: {which} was dropped.{format_examples(self._first, dropped)}")
        if untrained:
            raise JobError(
                f"{name}: its {self._held_out} usable records all fall in the held-out split, which "
                "leaves none to train on. Lower `holdout`, or cut large documents up with `split_by`."
            )
