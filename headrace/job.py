"""A validated job. docs/job.md describes each key."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from headrace.models import Model, find_model
from headrace.plugin import Augmenter, Converter, Kind, Objective, Source
from headrace.registry import Choice
from headrace.settings import Settings

Share = Annotated[float, Field(ge=0, lt=1)]


class Lora(Settings):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None
    dropout: Share = 0.0
    modules: list[str] | None = None


class Training(Settings):
    """The keys under `train` that decide the result."""

    objective: str | None = None
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    rows_per_step: PositiveInt = 8
    lr: PositiveFloat | None = None
    warmup: Share = 0.05
    decay: Literal["cosine", "linear", "none"] = "cosine"
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[Share, Share] = (0.9, 0.999)
    clip: PositiveFloat | None = 1.0
    init: Literal["pretrained", "random"] = "pretrained"
    start_from: Literal["base", "current"] = "base"
    lora: Lora | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give `steps` or `epochs`, not both.")
        if self.lora and self.init == "random":
            raise ValueError("`lora` freezes the base weights, so it cannot go with `init: random`.")
        return self

    @property
    def peak_lr(self) -> float:
        return self.lr or (2e-4 if self.lora or self.init == "random" else 2e-5)


class Execution(Settings):
    """The keys under `train` that may change while a run is unfinished."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt = 1
    nodes: PositiveInt = 1
    leader: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    parallel: Literal["ddp", "fsdp"] = "ddp"
    micro_rows: PositiveInt | None = None
    activation_checkpointing: bool = False
    checkpoint_every: PositiveInt = 100
    keep_checkpoints: PositiveInt = 3
    eval_every: PositiveInt | None = None
    log_every: PositiveInt = 1
    tracker: Literal["tensorboard", "wandb", "mlflow"] | None = None

    @model_validator(mode="after")
    def _can_meet(self) -> Self:
        if self.nodes > 1 and not self.leader:
            raise ValueError(
                "several `nodes` need `leader`, the HOST:PORT at which the others reach the first."
            )
        return self


class Gate(Settings):
    metric: str | None = None
    margin: float = 0.0
    significant: bool = False


class Schedule(Settings):
    cron: str | None = None
    every: Annotated[timedelta, Field(gt=timedelta(0))] | None = None
    timezone: str = "UTC"

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, value: Any) -> Any:
        return {"cron": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one(self) -> Self:
        if bool(self.cron) == bool(self.every):
            raise ValueError("give `cron`, or `every` in seconds.")
        if self.cron and len(self.cron.split()) not in (5, 6) and not self.cron.startswith("@"):
            raise ValueError(f"'{self.cron}' is not a cron line, such as '0 2 * * *'.")
        return self

    def __str__(self) -> str:
        return f"{self.cron} ({self.timezone})" if self.cron else f"every {self.every}"


class SourceKeys(Settings):
    path: Annotated[str, Field(min_length=1)]
    name: str | None = None
    use: str | None = None
    converter: str | None = None
    kind: str | None = None
    role: Literal["train", "eval"] = "train"
    weight: PositiveFloat | None = None
    max_invalid: Annotated[float, Field(ge=0, le=1)] | None = None
    max_depth: Annotated[int, Field(ge=1, le=400)] = 100


class AugmentKeys(Settings):
    use: str
    variants: PositiveInt = 1


class JobKeys(Settings):
    name: Annotated[str, Field(min_length=1)] | None = None
    kind: str
    model: Annotated[str, Field(min_length=1)]
    seq_len: Annotated[int, Field(ge=2)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    sources: Annotated[list[Any], Field(min_length=1)]
    augment: list[Any] = Field(default_factory=list)
    holdout: Share = 0.02
    dedup: Literal["none", "exact"] | None = None
    shuffle: bool = True
    max_invalid: Annotated[float, Field(ge=0, le=1)] = 0.01
    train: dict[str, Any] = Field(default_factory=dict)
    ray: Annotated[str, Field(min_length=1)] | None = None
    gate: Gate | None = None
    schedule: Schedule | None = None
    notify: Annotated[str, Field(pattern=r"^[\w-]+/[\w-]+$")] | None = None


@dataclass(frozen=True)
class JobSource:
    name: str
    path: str
    role: Literal["train", "eval"]
    weight: float | None
    max_invalid: float
    max_depth: int
    reader: Choice[Source]
    converter: Choice[Converter] | None
    kind: str
    options: dict[str, Any]

    @property
    def leased(self) -> bool:
        return self.role == "train" and self.reader.plugin.leases(self.reader.settings)


@dataclass(frozen=True)
class Augmentation:
    augmenter: Choice[Augmenter[Any]]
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
    kinds: dict[str, Choice[Kind[Any, Any]]]
    """The job's kind, and every other that a source names."""
    model: str
    seq_len: int | None
    seed: int
    sources: tuple[JobSource, ...]
    augment: tuple[Augmentation, ...]
    holdout: float
    dedup: Literal["none", "exact"]
    shuffle: bool
    objective: Choice[Objective]
    training: Training
    execution: Execution
    ray: str | None
    gate: Gate | None
    schedule: Schedule | None
    notify: str | None
    written: dict[str, Any]
    """The keys as they were given, without what addresses hold of secrets."""

    @property
    def folder(self) -> Path:
        return self.file.parent

    @cached_property
    def base_model(self) -> Model:
        """The hub is asked once, so all steps see one commit."""
        return find_model(self.model, self.folder)

    @property
    def leased_source(self) -> JobSource | None:
        return next((source for source in self.sources if source.leased), None)

    def held_out_share(self, source: JobSource) -> float:
        """Sources with `role: eval` are held out whole, and then nothing else is. A queue has no split."""
        if source.role == "eval":
            return 1.0
        return 0.0 if source.leased or any(other.role == "eval" for other in self.sources) else self.holdout
