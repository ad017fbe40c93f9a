"""Fetches a source and cuts it into parts. The parts are copies, so a file may change once this ends."""

from headrace import progress
from headrace.parts import Listing, Part, bundle
from headrace.workspace import Workspace


def download(workspace: Workspace, source: int, max_parts: int | None = None) -> str:
    reader, context = workspace.open_source(workspace.job.sources[source])
    parts: list[Part] = []
    complete = True
    with progress.bar(f"read {workspace.job.sources[source].name}", None, "B") as bar:
        for origins, pieces in bundle(reader.cut(context), reader.part_bytes):
            if len(parts) == max_parts and not reader.whole:
                complete = False
                break
            parts.append(Part(origins, workspace.store.put_value(pieces)))
            bar.update(sum(len(piece.data) for piece in pieces))
    return workspace.store.put_value(
        Listing(source, parts, dict(context.notes), complete, sorted(context.marks), folders=context.folders)
    )
