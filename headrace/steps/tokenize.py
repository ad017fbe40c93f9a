"""Turns a part's samples into a shard."""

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


def has_tokenizer_mismatch(part: Part) -> bool:
    """Return whether the fast tokenizer failed its check on this part. The stored note is the only record."""
    return TOKENIZER_MISMATCH in part.notes


def run_with_fallback(workspace: Workspace, step: "Tokenize", listing: Listing) -> Listing:
    source = workspace.job.sources[listing.source]
    done = run_step(workspace, step, listing)
    if any(map(has_tokenizer_mismatch, done.parts)):
        # The check is by sampling, so one difference puts the parts that passed in doubt too.
        log.warning(
            "%s: the fast tokenizer gave other ids than `tokenizers`, which is used instead.", source.name
        )
        done = run_step(workspace, replace(step, exact=True), listing)
    return done


@dataclass(frozen=True)
class Tokenize(KindStep):
    name = "tokenize"
    exact: bool = False

    def settings(self) -> object:
        return super().settings(), self.exact

    def build(self, context: PartContext) -> str:
        kind = self.instance(context)
        items = context.items(kind.sample_type)
        result = kind.tokenize([item.value for item in items], context.notes, exact=self.exact)
        for sample, why in sorted(result.drops.items()):
            if isinstance(why, JobError):
                raise JobError(f"{context.origin(items[sample].record)}: {why}")
            context.drop(items[sample].record, why)
        context.notes[TOKENIZER_MISMATCH] += result.suspect

        records = np.array([item.record for item in items], np.uint32)[np.asarray(result.samples, np.intp)]
        identities = np.frombuffer(context.record_index().identities, f"V{hashing.DIGEST_SIZE}")[records]
        ids = pa.Array.from_buffers(
            pa.binary(hashing.DIGEST_SIZE), len(records), [None, pa.py_buffer(identities.tobytes())]
        )
        table = result.table.append_column("record", from_numpy(records)).append_column("record_id", ids)
        columns = (to_numpy(table[name].combine_chunks()) for name in RowIndex.__struct_fields__)
        context.rows = RowIndex(*(column.astype("<u4").tobytes() for column in columns))
        return put_table(context.store, table)
