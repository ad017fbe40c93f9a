"""The `tokenize` step: turns the samples of a part into a shard."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from headrace.errors import JobError
from headrace.shards.parts import Listing, Part, RowIndex
from headrace.shards.shard import from_numpy, put_table, to_numpy
from headrace.steps.convert import KindStep
from headrace.steps.runner import PartContext, run_step
from headrace.store import hashing
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

TOKENIZER_MISMATCH = "parts on which the fast tokenizer disagreed with `tokenizers`"
"""The text of a note. It is stored in cache entries, so it must not change."""


@dataclass(frozen=True)
class Tokenize(KindStep):
    """The step that calls `Kind.tokenize` on a part's samples, and stores the rows as a shard.

    It adds two columns that tie a row to its record: `record`, the position in the part's record index, and
    `record_id`, the hash of the record's identity.
    """

    name = "tokenize"
    exact: bool = False
    """Whether to use the reference tokenizer in place of the fast one."""

    def settings(self) -> object:
        return super().settings(), self.exact

    def build(self, context: PartContext) -> str:
        kind = self.create_kind(context)
        items = context.items(kind.sample_type)
        result = kind.tokenize([item.value for item in items], context.notes, exact=self.exact)
        for sample, cause in sorted(result.drops.items()):
            if isinstance(cause, JobError):
                raise JobError(f"{context.origin(items[sample].record)}: {cause}")
            context.drop(items[sample].record, cause)
        context.notes[TOKENIZER_MISMATCH] += result.suspect

        record_of_sample = np.array([item.record for item in items], np.uint32)
        record_of_row = record_of_sample[np.asarray(result.samples, np.intp)]
        identities = np.frombuffer(context.record_index().identities, f"V{hashing.DIGEST_SIZE}")
        buffer = pa.py_buffer(identities[record_of_row].tobytes())
        record_ids = pa.Array.from_buffers(pa.binary(hashing.DIGEST_SIZE), len(record_of_row), [None, buffer])
        table = result.table.append_column("record", from_numpy(record_of_row))
        table = table.append_column("record_id", record_ids)
        columns = (to_numpy(table[name].combine_chunks()) for name in RowIndex.__struct_fields__)
        context.rows = RowIndex(*(column.astype("<u4").tobytes() for column in columns))
        return put_table(context.store, table)


def run_with_fallback(workspace: Workspace, step: Tokenize, listing: Listing) -> Listing:
    """Tokenize a source, and redo all of it with the reference tokenizer if the fast one failed a check.

    Only a sample of each part is checked, so one mismatch also puts the parts that passed in doubt.
    """
    source = workspace.job.sources[listing.source]
    shards = run_step(workspace, step, listing)
    if any(map(has_tokenizer_mismatch, shards.parts)):
        log.warning(
            "%s: the fast tokenizer gave other ids than `tokenizers`, which is used instead.", source.name
        )
        shards = run_step(workspace, replace(step, exact=True), listing)
    return shards


def has_tokenizer_mismatch(part: Part) -> bool:
    """Return whether the fast tokenizer failed its check on this part. The stored note is the only record."""
    return TOKENIZER_MISMATCH in part.notes
