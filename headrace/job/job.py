"""A validated job."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.models.resolve import Model, find_model
from headrace.plugin import Augmenter, Converter, Kind, Objective, Source
from headrace.plugin.registry import PluginRef
from headrace.settings.job import Dedup, Execution, Gate, Role, Schedule, Training


@dataclass(frozen=True)
class JobSource:
    name: str
    path: str
    role: Role
    weight: float | None
    max_invalid: float
    max_depth: int
    reader: PluginRef[Source]
    converter: PluginRef[Converter] | None
    kind: str
    options: dict[str, Any]

    @property
    def is_leased(self) -> bool:
        return self.role == "train" and self.reader.plugin.leases(self.reader.settings)


@dataclass(frozen=True)
class Augmentation:
    augmenter: PluginRef[Augmenter[Any]]
    variants: int

    @property
    def random(self) -> bool:
        return self.augmenter.plugin.draws(self.augmenter.settings)


@dataclass(frozen=True)
class Job:
    name: str
    file: Path
    overrides: tuple[str, ...]
    kind: str
    kinds: dict[str, PluginRef[Kind[Any, Any]]]
    """The job's kind, and every other that a source names."""
    model: str
    seq_len: int | None
    seed: int
    sources: tuple[JobSource, ...]
    """Those that are trained on or scored."""
    excluded: tuple[JobSource, ...]
    augment: tuple[Augmentation, ...]
    holdout: float
    dedup: Dedup
    decontaminate: bool
    shuffle: bool
    objective: PluginRef[Objective]
    training: Training
    execution: Execution
    ray: str | None
    gate: Gate | None
    schedule: Schedule | None
    notify: str | None
    raw_values: dict[str, Any]
    """The keys as they were given, without what addresses hold of secrets."""

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def inputs(self) -> tuple[JobSource, ...]:
        """All that it reads. A listing names its source by its place here."""
        return self.sources + self.excluded

    @property
    def needs_word_hashes(self) -> bool:
        return self.dedup == "near" or self.decontaminate or bool(self.excluded)

    @cached_property
    def base_model(self) -> Model:
        """The hub is asked once, so all steps see one commit."""
        return find_model(self.model, self.folder)

    @property
    def leased_source(self) -> JobSource | None:
        return next((source for source in self.sources if source.is_leased), None)

    def held_out_fraction(self, source: JobSource) -> float:
        """Sources with `role: eval` are held out whole, and then nothing else is. A queue has no split."""
        if source.role == "eval":
            return 1.0
        return (
            0.0 if source.is_leased or any(other.role == "eval" for other in self.sources) else self.holdout
        )
