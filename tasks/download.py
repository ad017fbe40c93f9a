"""The `download` task: from a source to raw parts."""

from collections.abc import Iterator

from headrace import progress
from headrace.orchestration.task import task
from headrace.shards.parts import Bundle, Listing, ListingRef, bundle_pieces, conceal_origins
from headrace.steps.intake import store_parts
from headrace.strings.references import conceal
from headrace.workspace import Workspace


def _source_name(workspace: Workspace, number: int, *_: object) -> str:
    return workspace.job.inputs[number].name


@task("download", subject=_source_name)
def download(workspace: Workspace, number: int, max_parts: int | None = None) -> ListingRef:
    """Fetch the job's source of that number, cut it into parts, and copy those into the store.

    Personal data and erased records are taken out on the way.

    Later tasks read only the copies, so the source may change once this ends. `max_parts` stops early, unless
    the source only makes sense as a whole.
    """
    source = workspace.job.inputs[number]
    reader, context = workspace.open_source(source)
    is_complete = True

    def read_bundles() -> Iterator[Bundle]:
        nonlocal is_complete
        for count, (origins, pieces) in enumerate(bundle_pieces(reader.cut(context), reader.part_bytes)):
            if count == max_parts and not reader.whole and source.role != "exclude":
                is_complete = False
                return
            yield conceal_origins(origins), pieces
            bar.update(sum(len(piece.data) for piece in pieces))

    with progress.open_bar(f"read {source.name}", None, "B") as bar:
        parts = store_parts(workspace, source, read_bundles(), context.notes)
    notes = {conceal(note): count for note, count in context.notes.items()}
    folders = {conceal(file): pair for file, pair in context.folders.items()}
    return workspace.save_listing(
        Listing(number, parts, notes, is_complete, sorted(context.marks), folders=folders)
    )
