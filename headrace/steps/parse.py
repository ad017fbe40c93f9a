"""Turns raw pieces into validated records, and opens the ledger that accounts for each."""

from dataclasses import dataclass
from typing import Any

from headrace import digests
from headrace.errors import Drop, Invalid
from headrace.parts import SIDES, Item, Ledger, Piece
from headrace.plugin import Kind, Source
from headrace.registry import Choice
from headrace.runner import Step, Work, run_step
from headrace.workspace import Workspace

_NO_HASH = bytes(digests.SIZE)


def parse(workspace: Workspace, parts: str) -> str:
    listing, source = workspace.listing(parts)
    step = Parse(source.reader, workspace.job.kinds[source.kind], source.options)
    return workspace.store.put_value(run_step(workspace, step, listing))


@dataclass(frozen=True)
class Parse(Step):
    name = "parse"
    reader: Choice[Source]
    kind: Choice[Kind[Any, Any]]
    options: dict[str, Any]

    def settings(self) -> object:
        return self.reader.code, self.kind.code, self.options

    def build(self, work: Work) -> str:
        read, kind = self.reader.plugin.read, self.kind.plugin
        options = kind.Options.model_validate(self.options)
        lines: list[int] = []
        items, pieces, identities, split_keys, sides = [], [], [], [], []
        for number, piece in enumerate(work.store.get_value(work.part.data, list[Piece])):
            for line, raw in read(piece, work.notes):
                identity = split_key = _NO_HASH
                side = None
                try:
                    if isinstance(raw, Drop):
                        raise raw
                    record = kind.parse(raw, options, work.notes)
                    identity = split_key = digests.fingerprint(kind.identity(record))
                    if (key := kind.split_key(record)) is not None:
                        split_key = digests.fingerprint(key)
                    side = kind.side(record)
                    items.append(Item(len(lines), record))
                except Drop as why:
                    work.drop(len(lines), why)
                except RecursionError:
                    work.drop(len(lines), Invalid("nested too deeply"))
                except Exception as error:
                    error.add_note(f"The record is {work.part.origins[number].at(line)}.")
                    raise
                pieces.append(number)
                lines.append(line)
                identities.append(identity)
                split_keys.append(split_key)
                sides.append(SIDES.index(side))
        work.new_ledger = Ledger(pieces, lines, b"".join(identities), b"".join(split_keys), bytes(sides))
        return work.store.put_value(items)
