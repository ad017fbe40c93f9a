"""What every step works with: the job, the store and the pool."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.job.file import load_job
from headrace.job.job import Job, JobSource
from headrace.manifest import Manifest
from headrace.models import Model
from headrace.parallel.pool import Pool, available_cores
from headrace.parallel.ray import RayCluster
from headrace.plugin import Kind, Notes, Source, SourceContext
from headrace.plugin.queue import Queue
from headrace.runs.history import History
from headrace.shards.parts import Listing
from headrace.store.objects import Store, report_disk_full


class Workspace:
    def __init__(self, job: Job, store: Store, pool: Pool) -> None:
        self.job = job
        self.store = store
        self.pool = pool
        self.history = History.of(store, job.name)
        self.used: set[str] = set()
        """The objects that the steps have made or reused."""
        self.missing: dict[str, int] | None = None
        """While this is set, steps build nothing, and count here the parts that each lacks."""

    @cached_property
    def recipes(self) -> dict[str, dict[str, Any]]:
        """Each kind's recipe. Resolved once, so that all steps of a run see the same tokenizer."""
        kinds = self.job.kinds.items()
        return {name: kind.plugin.resolve(self.job, kind.settings, self.store) for name, kind in kinds}

    @property
    def base_model(self) -> Model:
        return self.job.base_model

    def check(self) -> None:
        """Raises for the faults that show at once: a missing file or model."""
        for reader, context in map(self.open_source, self.job.inputs):
            reader.check(context)
        self.base_model  # noqa: B018  (finds it)

    def reopened(self) -> "Workspace":
        """One that has resolved nothing yet."""
        return Workspace(self.job, self.store, self.pool)

    def open_source(self, source: JobSource) -> tuple[Source, SourceContext]:
        reader = source.reader.plugin(source.reader.settings)
        return reader, SourceContext(source.path, self.job.folder, self.store, Notes())

    def kind(self, manifest: Manifest, name: str) -> Kind[Any, Any]:
        """As that manifest's shards were made."""
        plugin = self.job.kinds[name].plugin
        return plugin(manifest.recipes[name], plugin.Options(), self.store)

    def queue(self, source: JobSource) -> Queue:
        reader, context = self.open_source(source)
        return reader.queue(context)

    def listing(self, name: str) -> tuple[Listing, JobSource]:
        listing = self.store.get_value(name, Listing)
        return listing, self.job.inputs[listing.source]


@contextmanager
def open_workspace(
    job_file: str | Path,
    store: str | Path | None = None,
    overrides: Sequence[str] = (),
    workers: int | None = None,
    cluster: type[RayCluster] = RayCluster,
    *,
    guarded: bool = True,
) -> Iterator[Workspace]:
    """`guarded` keeps `gc` from freeing what is in use, and needs the right to write."""
    job = load_job(job_file, overrides)
    opened = Store.create(store or job.folder / ".headrace")
    pool = cluster(job.ray, workers, opened) if job.ray else Pool(workers or available_cores())
    with opened.in_use() if guarded else nullcontext(), closing(pool), report_disk_full(opened):
        yield Workspace(job, opened, pool)
