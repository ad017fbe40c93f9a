"""Fetches a source and cuts it into parts. The parts are copies, so a file may change once this ends."""

from concurrent.futures import Future, ThreadPoolExecutor

from headrace import progress
from headrace.shards.parts import Listing, Origin, Part, bundle_pieces
from headrace.workspace import Workspace


def download(workspace: Workspace, source: int, max_parts: int | None = None) -> str:
    own = workspace.job.inputs[source]
    reader, context = workspace.open_source(own)
    stored: list[tuple[list[Origin], Future[str]]] = []
    complete = True
    # One part is hashed and written while the next is read.
    with (
        progress.bar(f"read {own.name}", None, "B") as bar,
        ThreadPoolExecutor(1) as thread,
    ):
        for origins, pieces in bundle_pieces(reader.cut(context), reader.part_bytes):
            if len(stored) == max_parts and not reader.whole and own.role != "exclude":
                complete = False
                break
            if stored:
                stored[-1][1].result()
            stored.append((origins, thread.submit(workspace.store.put_value, pieces)))
            bar.update(sum(len(piece.data) for piece in pieces))
    parts = [Part(origins, name.result()) for origins, name in stored]
    return workspace.store.put_value(
        Listing(source, parts, dict(context.notes), complete, sorted(context.marks), folders=context.folders)
    )
