"""The job after validation, with its defaults filled in and its plugins found."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.models.resolve import Model, find_model
from headrace.plugin import Augmenter, Converter, Kind, Objective, Source
from headrace.plugin.registry import PluginRef
from headrace.settings.job import Check, Dedup, Execution, Expect, HoldoutBy, Role, Schedule, Training


@dataclass(frozen=True)
class JobSource:
    """One entry of `sources`. `headrace.settings.job.SourceKeys` describes the keys that it comes from."""

    name: str
    """Unique within the job, and free of secrets."""
    path: str
    role: Role
    weight: float | None
    max_invalid: float
    max_depth: int
    expect: Expect
    reader: PluginRef[Source]
    """The source plugin."""
    converter: PluginRef[Converter] | None
    kind: str
    options: dict[str, Any]
    """The values of the kind's `Options`."""

    @property
    def is_leased(self) -> bool:
        """Whether its records are leased from a queue and trained in rounds."""
        return self.role == "train" and self.reader.plugin.leases(self.reader.settings)


@dataclass(frozen=True)
class Augmentation:
    """One entry of `augment`."""

    augmenter: PluginRef[Augmenter[Any]]
    variants: int

    @property
    def is_random(self) -> bool:
        """Whether the augmenter is random under its settings, so that held-out records skip it."""
        return self.augmenter.plugin.draws(self.augmenter.settings)


@dataclass(frozen=True)
class Job:
    """A validated job file. `headrace.settings.job.JobKeys` describes the keys that its fields come from.

    Plugins may rely on `name`, `folder`, `seed`, `seq_len` and `base_model`: see
    `headrace.plugin.job_info.JobInfo`. A job is immutable, and holds its plugins as `PluginRef`s.
    """

    name: str
    file: Path
    """The absolute path of the job file."""
    overrides: tuple[str, ...]
    """The `--set` arguments that were applied to the file."""
    kind: str
    kinds: dict[str, PluginRef[Kind[Any, Any]]]
    """The job's kind, and every other that a source names."""
    model: str
    seq_len: int | None
    seed: int
    sources: tuple[JobSource, ...]
    """The sources that are trained on or scored."""
    excluded: tuple[JobSource, ...]
    """The sources with `role: exclude`."""
    augment: tuple[Augmentation, ...]
    holdout: float
    holdout_by: HoldoutBy | None
    """None leaves it to the store: see `headrace.runs.defaults`."""
    dedup: Dedup
    decontaminate: bool
    shuffle: bool
    objective: PluginRef[Objective]
    training: Training
    execution: Execution
    ray: str | None
    gate: tuple[Check, ...] | None
    """The checks, each with its metric. Empty if the job has no `gate` key, and None for `gate: false`."""
    schedule: Schedule | None
    notify: str | None
    raw_values: dict[str, Any]
    """The keys as they were written, with the overrides applied and secrets redacted."""

    @property
    def folder(self) -> Path:
        """The job file's folder, which relative paths start from."""
        return self.file.parent

    @property
    def inputs(self) -> tuple[JobSource, ...]:
        """All sources, the excluded ones last. `Listing.source` is an index into this."""
        return self.sources + self.excluded

    @property
    def needs_word_hashes(self) -> bool:
        """Whether the job compares the text of records, for near-deduplication or decontamination."""
        return self.dedup == "near" or self.decontaminate or bool(self.excluded)

    @cached_property
    def base_model(self) -> Model:
        """The job's model. The hub is asked only once, so that all tasks see the same commit."""
        return find_model(self.model, self.folder)

    @property
    def leased_source(self) -> JobSource | None:
        """The queue that the job trains from, if it has one."""
        return next((source for source in self.sources if source.is_leased), None)

    def held_out_fraction(self, source: JobSource) -> float:
        """Return the fraction of a source's records to hold out.

        A source with `role: eval` is held out entirely, and then no other source is split. A queue is never
        split.
        """
        if source.role == "eval":
            return 1.0
        return (
            0.0 if source.is_leased or any(other.role == "eval" for other in self.sources) else self.holdout
        )
