"""The `download` task: from a source to raw parts."""

from concurrent.futures import Future, ThreadPoolExecutor

from msgspec import structs

from headrace import progress
from headrace.orchestration.task import task
from headrace.shards.parts import Listing, ListingRef, Origin, Part, bundle_pieces
from headrace.strings.references import conceal
from headrace.workspace import Workspace


def _source_name(workspace: Workspace, number: int, *_: object) -> str:
    return workspace.job.inputs[number].name


@task("download", subject=_source_name)
def download(workspace: Workspace, number: int, max_parts: int | None = None) -> ListingRef:
    """Fetch the job's source of that number, cut it into parts, and copy those into the store.

    Later tasks read only the copies, so the source may change once this ends. `max_parts` stops early, unless
    the source only makes sense as a whole.
    """
    source = workspace.job.inputs[number]
    reader, context = workspace.open_source(source)
    stored: list[tuple[list[Origin], Future[str]]] = []
    is_complete = True
    # One part is hashed and written while the next is read.
    with progress.open_bar(f"read {source.name}", None, "B") as bar, ThreadPoolExecutor(1) as thread:
        for origins, pieces in bundle_pieces(reader.cut(context), reader.part_bytes):
            if len(stored) == max_parts and not reader.whole and source.role != "exclude":
                is_complete = False
                break
            if stored:
                stored[-1][1].result()
            stored.append((origins, thread.submit(workspace.store.put_value, pieces)))
            bar.update(sum(len(piece.data) for piece in pieces))
    # A file's name may hold the value of a reference, and is saved in the manifest.
    parts = [
        Part([structs.replace(origin, file=conceal(origin.file)) for origin in origins], digest.result())
        for origins, digest in stored
    ]
    notes = {conceal(note): count for note, count in context.notes.items()}
    folders = {conceal(file): pair for file, pair in context.folders.items()}
    return workspace.save_listing(
        Listing(number, parts, notes, is_complete, sorted(context.marks), folders=folders)
    )
