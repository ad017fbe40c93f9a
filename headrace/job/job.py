"""The job after validation, with its defaults filled in and its plugins found."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.errors import JobError
from headrace.job.exports import JobExport
from headrace.job.scorers import Directions, JobScorer, list_metrics
from headrace.models.resolve import Model, find_current_model, find_model
from headrace.plugin import Augmenter, Converter, Filter, Kind, Objective, Scorer, Source
from headrace.plugin.examples import HasExamples
from headrace.plugin.registry import PluginRef
from headrace.plugin.sampling import HasPrompts, Sampling
from headrace.plugin.transform import RawFilter
from headrace.settings.base import SettingError
from headrace.settings.job import Cadence, Check, Dedup, Execution, Expect, HoldoutBy, Role, Training
from headrace.settings.operation import Notify, Schedule
from headrace.store.paths import DEFAULT_STORE, StorePath

JOB_PREFIX = "job:"


@dataclass(frozen=True)
class JobSource:
    """One entry of `sources`. `headrace.settings.job.SourceKeys` describes the keys that it comes from."""

    name: str
    """Unique within the job, and free of secrets."""
    path: str
    shown_path: str
    """`path` with its references as they were written, and without secrets."""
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
    where: dict[str, Any]
    ignore: list[str]
    has_own_fields: bool
    """Whether the entry itself sets `fields`, as opposed to the top of the job."""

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
    filters: tuple[PluginRef[Filter[Any]], ...]
    augment: tuple[Augmentation, ...]
    holdout: float
    holdout_by: HoldoutBy | None
    """None leaves it to the store: see `headrace.runs.defaults`."""
    dedup: Dedup
    decontaminate: bool
    shuffle: bool
    objective: PluginRef[Objective]
    training: Training
    cadence: Cadence
    execution: Execution
    ray: str | None
    scorers: tuple[JobScorer, ...]
    """The entries of `scorers`. `all_scorers` adds the objective's."""
    gate: tuple[Check, ...] | None
    """The checks, each with its metric. Empty if the job has no `gate` key, and None for `gate: false`."""
    schedule: Schedule | None
    notify: Notify | None
    time_limit: timedelta | None
    exports: tuple[JobExport, ...]
    raw_values: dict[str, Any]
    """The keys as they were written, with the overrides applied and secrets redacted."""
    origin: str | None
    """For a copy that a deployment has carried here, the folder that it was made from."""
    unresolved: tuple[SettingError, ...] = ()
    """An error for each `${env:NAME}` or `${secret:NAME}` that has no value on this machine."""
    is_swept: bool = False
    """Whether it is a variant in `headrace sweep`, which ranks it on the validation split."""
    store_root: StorePath | None = None
    """The store in which `job:NAME` is looked up, if it is not the default one."""

    @property
    def folder(self) -> Path:
        """The job file's folder, which relative paths start from."""
        return self.file.parent

    def check_references(self, *, in_export: int | None = None) -> None:
        """Raise `JobError` for a reference without a value: in that entry of `export`, or in no entry."""
        for error in self.unresolved:
            if (error.key[1] if error.key[0] == "export" else None) == in_export:
                raise JobError(f"{self.file}: {error}")

    @property
    def needs_examples(self) -> bool:
        """Whether the held-out prompts are needed: to score replies, or to check a converted model."""
        has_prompts = issubclass(self.kinds[self.kind].plugin, HasExamples)
        return bool(self.scorers) or (has_prompts and any(each.ref.plugin.converts for each in self.exports))

    @property
    def raw_filters(self) -> tuple[PluginRef[RawFilter], ...]:
        """Those of `filters` that run before a record is stored."""
        filters: tuple[PluginRef[Any], ...] = self.filters
        return tuple(ref for ref in filters if issubclass(ref.plugin, RawFilter))

    @property
    def record_filters(self) -> tuple[PluginRef[Filter[Any]], ...]:
        """The other `filters`."""
        return tuple(ref for ref in self.filters if not issubclass(ref.plugin, RawFilter))

    @property
    def inputs(self) -> tuple[JobSource, ...]:
        """All sources, the excluded ones last. `Listing.source` is an index into this."""
        return self.sources + self.excluded

    @property
    def needs_word_hashes(self) -> bool:
        """Whether the job compares the text of records, for near-deduplication or decontamination."""
        return self.dedup == "near" or self.decontaminate or bool(self.excluded)

    @property
    def all_scorers(self) -> tuple[JobScorer, ...]:
        """`scorers` and then `train.scorer`, which this imports."""
        spec = self.objective.plugin.reward_scorer(self.objective.settings)
        if not spec:
            return self.scorers
        ref = PluginRef[Scorer].from_spec("scorer", spec, self.folder, ("train", "scorer"))
        return *self.scorers, JobScorer("reward", ref, "train.scorer")

    @property
    def max_new_tokens(self) -> int | None:
        """`train.max_new_tokens`, which the objectives for rollouts have as a key of their own."""
        return self.objective.values.get("max_new_tokens", self.execution.max_new_tokens)

    @property
    def metrics(self) -> Directions:
        """The metrics that a gate can compare."""
        return list_metrics(self.scorers, self.objective, is_sampled=bool(self.sampling))

    @property
    def main_metric(self) -> str | None:
        """The metric that chooses checkpoints and settings: the gate's first, or else the job's first."""
        return self.gate[0].metric if self.gate else next(iter(self.metrics), None)

    @property
    def scoring_inputs(self) -> object:
        """What decides an evaluation besides the model, the data and the objective's keys."""
        inputs = self.objective.plugin.scoring_inputs(self.objective.settings, self.folder)
        if self.objective.plugin.relative_metrics:
            inputs = inputs, (self.reference_model or self.base_model).identity
        if not (self.scorers or self.objective.plugin.measures_reply_length):
            return inputs
        keys = inputs, [scorer.cache_key for scorer in self.scorers], self.max_new_tokens
        return (keys, [scorer.weight for scorer in self.scorers]) if self.sampling else keys

    @cached_property
    def base_model(self) -> Model:
        """The job's model. The hub is asked only once, so that all tasks see the same commit."""
        return self.find_model(self.model)

    @cached_property
    def reference_model(self) -> Model | None:
        """The model that `train.reference` names, if any."""
        name = self.objective.plugin.reference(self.objective.settings)
        try:
            return self.find_model(name) if name else None
        except JobError as error:
            raise JobError(f"train.reference: {str(error).removeprefix('model: ')}") from None

    def find_model(self, name: str, revision: str | None = None) -> Model:
        """Find a model that the job names. `job:NAME` is the current model of another job in its store."""
        if not name.startswith(JOB_PREFIX):
            return find_model(name, self.folder, revision)
        other = name.removeprefix(JOB_PREFIX)
        if other == self.name:
            raise JobError(
                f"model: {name} is this job. To continue its model, set `train.start_from: current`."
            )
        return find_current_model(other, self.store_root or self.folder / DEFAULT_STORE)

    @property
    def sampling(self) -> Sampling | None:
        """The job's `sample`, if it trains on replies that it draws itself."""
        kind = self.kinds[self.kind]
        return kind.plugin.sampling(kind.settings) if issubclass(kind.plugin, HasPrompts) else None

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

    @property
    def needs_validation(self) -> bool:
        """Whether some of the training records are set aside to choose a checkpoint or a setting."""
        return self.is_swept or self.training.validates

    def validation_fraction(self, source: JobSource) -> float:
        """Return the fraction of a source's training records that form the validation split."""
        return self.holdout if self.needs_validation and source.role == "train" else 0.0
