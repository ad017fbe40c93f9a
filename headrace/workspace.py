"""The workspace: the job, the store and the pool that the tasks of one command share."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.errors import JobError, conceal_errors
from headrace.job.file import load_job
from headrace.job.job import Job, JobSource
from headrace.manifest import Manifest
from headrace.models import Model
from headrace.parallel.machine import available_cores
from headrace.parallel.pool import Pool
from headrace.parallel.ray import RayCluster
from headrace.plugin import Kind, Notes, Source, SourceContext
from headrace.plugin.queue import Queue
from headrace.settings.job import Precision
from headrace.shards.parts import Listing, ListingRef
from headrace.store.objects import Store, report_disk_full
from headrace.store.paths import DEFAULT_STORE
from headrace.strings.references import REFERENCE, conceal_values

Recipes = dict[str, dict[str, Any]]
"""The result of `Kind.resolve` for each of a job's kinds, by name."""


class Workspace:
    """The first argument of every task. Pass `recipes` to use those in place of resolving the job's."""

    def __init__(self, job: Job, store: Store, pool: Pool, recipes: Recipes | None = None) -> None:
        self.job = job
        self.store = store
        self.pool = pool
        self.used_objects: set[str] = set()
        """The digests of what the steps have built or reused, which garbage collection must keep."""
        self.precision: Precision | None = None
        """The precision of the run in hand, which overrules the hardware's: see `headrace.runs.precision`."""
        self._recipes = recipes

    def with_precision(self, precision: Precision) -> "Workspace":
        """Return a workspace that trains and scores in this precision."""
        workspace = copy(self)
        workspace.precision = precision
        return workspace

    @property
    def recipes(self) -> Recipes:
        return self.resolve_recipes()

    @property
    def base_model(self) -> Model:
        return self.resolve_model()

    def resolve_recipes(self) -> Recipes:
        """Resolve each kind's recipe, once, so that all tasks see the same tokenizer and template.

        Raises `JobError` if one of those is at fault. It does not touch the sources.
        """
        if self._recipes is None:
            self.job.check_references()
            recipes = {
                name: kind.plugin.resolve(self.job, kind.settings, self.store)
                for name, kind in self.job.kinds.items()
            }
            _refuse_references(self.job, recipes)
            self._recipes = recipes
        return self._recipes

    def resolve_model(self) -> Model:
        """Find the job's model, once. Raises `JobError` if there is none of that name."""
        return self.job.base_model

    def check(self) -> None:
        """Raise `JobError` for the problems that show without reading any data: a missing file or model."""
        for reader, context in map(self.open_source, self.job.inputs):
            reader.check(context)
        self.resolve_model()
        _ = self.job.reference_model

    def open_source(self, source: JobSource) -> tuple[Source, SourceContext]:
        """Create the source plugin for an entry of `sources`, and the context to call it with."""
        self.job.check_references()
        reader = source.reader.plugin(source.reader.settings)
        return reader, SourceContext(source.path, self.job.folder, self.store, Notes())

    def create_kind(self, manifest: Manifest, name: str) -> Kind[Any, Any]:
        """Create the named kind from the recipe in `manifest`, so it has the tokenizer of those shards."""
        plugin = self.job.kinds[name].plugin
        return plugin(manifest.recipes[name], plugin.Options(), self.store)

    def open_queue(self, source: JobSource) -> Queue:
        """Create the queue of a source whose records are leased."""
        reader, context = self.open_source(source)
        return reader.queue(context)

    def load_listing(self, ref: ListingRef) -> tuple[Listing, JobSource]:
        """Load a listing that an earlier task saved, and return it with its source."""
        listing = self.store.get_value(ref, Listing)
        return listing, self.job.inputs[listing.source]

    def save_listing(self, listing: Listing) -> ListingRef:
        """Store a listing, and return the reference that the next task takes."""
        return ListingRef(self.store.put_value(listing))


def _refuse_references(job: Job, recipes: Recipes) -> None:
    """Raise `JobError` if a recipe holds the value of a reference in a kind's keys. Manifests store it."""
    stored = str(conceal_values(recipes))
    for key in (key for kind in job.kinds.values() for key in ("model", *kind.plugin.Settings.model_fields)):
        for match in REFERENCE.finditer(str(job.raw_values.get(key))):
            if match[0] in stored:
                raise JobError(
                    f"{key}: the manifest would store the value of {match[0]}. Write it out instead."
                )


@contextmanager
def open_workspace(
    job_file: str | Path,
    store: str | Path | None = None,
    overrides: Sequence[str] = (),
    workers: int | None = None,
    cluster: type[RayCluster] = RayCluster,
    *,
    protect_from_gc: bool = True,
) -> Iterator[Workspace]:
    """Load a job, open its store, and close its pool at the end.

    `protect_from_gc` keeps what is in use from being freed, and needs write access to the store.
    """
    job = load_job(job_file, overrides)
    opened = Store.create(store or job.folder / DEFAULT_STORE)
    job = replace(job, store_root=opened.root)
    pool = cluster(job.ray, workers, opened) if job.ray else Pool(workers or available_cores())
    with (
        opened.protect_from_gc() if protect_from_gc else nullcontext(),
        closing(pool),
        conceal_errors(),
        report_disk_full(opened),
    ):
        yield Workspace(job, opened, pool)
