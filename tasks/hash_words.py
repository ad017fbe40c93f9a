"""The `words` task: hashes the text of records, for near-deduplication and decontamination."""

from headrace.dedup import boilerplate
from headrace.dedup.word_hashes import WordHashes
from headrace.orchestration.task import source_name, task
from headrace.parallel.threads import prefetch_map
from headrace.shards.parts import ListingRef, Part, RecordIndex
from headrace.steps.hash_words import HashExcludedWords, HashWords, MarkBoilerplate
from headrace.steps.runner import run_step
from headrace.workspace import Workspace


@task("words", subject=source_name)
def hash_words(workspace: Workspace, parts: ListingRef) -> ListingRef:
    """Hash the words of one source's records, and mark the boilerplate that many of them share.

    `parts` holds parsed records, or the raw parts of a source with `role: exclude`.
    """
    job, store = workspace.job, workspace.store
    listing, source = workspace.load_listing(parts)
    is_excluded = source.role == "exclude"
    hashing = HashExcludedWords.for_source(job, source) if is_excluded else HashWords(job.kinds[source.kind])
    listing = run_step(workspace, hashing, listing)

    def load_hashes(part: Part) -> tuple[RecordIndex, WordHashes]:
        return store.get_value(part.record_index, RecordIndex), WordHashes.load(store, part.word_hashes)

    common = boilerplate.find_common_ngrams(
        prefetch_map(load_hashes, listing.parts, store.max_concurrent_reads)
    )
    marking = MarkBoilerplate(
        (hashing.name, hashing.version, hashing.settings()),
        common.astype("<u8").tobytes(),
        needs_signatures=job.dedup == "near" and not is_excluded,
    )
    return workspace.save_listing(run_step(workspace, marking, listing))
