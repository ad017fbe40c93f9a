"""The engine's keys in a job file. Plugins bring their own."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, WithJsonSchema, model_validator

from headrace.settings.base import Settings
from headrace.settings.plugin_spec import PluginSpec

Share = Annotated[float, Field(ge=0, lt=1)]
Role = Literal["train", "eval", "exclude"]
Dedup = Literal["none", "exact", "near"]


class Lora(Settings):
    rank: PositiveInt = 16
    """The adapter's rank."""
    alpha: PositiveFloat | None = None
    """Its scale. Default: twice the rank."""
    dropout: Share = 0.0
    """On its input."""
    modules: list[str] | None = None
    """The names of the layers to adapt. Default: all linear layers."""


class Training(Settings):
    """The keys under `train` that decide the result."""

    objective: str | None = None
    """An objective [plugin](plugins.md). Default: the kind's."""
    steps: PositiveInt | None = None
    """How many steps to take. Give this or `epochs`."""
    epochs: PositiveInt | None = None
    """How many passes to make over every source. Default: 1."""
    rows_per_step: PositiveInt = 8
    """Rows of `seq_len` tokens in one step, on all ranks together. For retrieval, queries."""
    lr: PositiveFloat | None = None
    """AdamW's peak learning rate. Default: 2e-5; 2e-4 with LoRA or random weights; 1e-3 for music."""
    warmup: Share = 0.05
    """The share of steps over which the rate rises."""
    decay: Literal["cosine", "linear", "none"] = "cosine"
    """`cosine`, `linear` or `none`."""
    weight_decay: NonNegativeFloat = 0.0
    """For matrices; biases and norms have none."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's betas."""
    clip: PositiveFloat | None = 1.0
    """The largest gradient norm; null for no limit."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` needs only the model's configuration and tokenizer."""
    start_from: Literal["base", "current"] = "base"
    """`current` goes on from the job's [current model](../how-to/ship-only-better-models.md)."""
    lora: Lora | None = None
    """Trains an adapter, and not the weights. `{}` takes the defaults."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give `steps` or `epochs`, not both.")
        if self.lora and self.init == "random":
            raise ValueError("`lora` freezes the base weights, so it cannot go with `init: random`.")
        return self

    @property
    def max_epochs(self) -> int | None:
        """The epochs after which the batches end. Under `steps` they do not."""
        return None if self.steps else self.epochs or 1

    @property
    def peak_lr(self) -> float:
        return self.lr or (2e-4 if self.lora or self.init == "random" else 2e-5)


class Execution(Settings):
    """The keys under `train` that may change while a run is unfinished."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cuda` if there is one, else `cpu`. CUDA computes in bf16, on fp32 trained weights."""
    devices: PositiveInt = 1
    """Ranks on each node: GPUs, or processes on the CPU."""
    nodes: PositiveInt = 1
    """Machines."""
    leader: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    """With several nodes, the `HOST:PORT` at which the others reach the one that runs the task."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """With `ddp` each rank holds the whole model. `fsdp` divides the weights, gradients and optimiser
    state."""
    micro_rows: PositiveInt | None = None
    """Rows in one forward pass. Lower it to save memory. Default: 2,048 tokens' worth on the CPU, 8,192 on
    CUDA."""
    activation_checkpointing: bool = False
    """Saves memory by computing activations twice."""
    checkpoint_every: PositiveInt = 100
    """Steps between checkpoints."""
    keep_checkpoints: PositiveInt = 3
    """How many stay."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations, besides those before and after."""
    log_every: PositiveInt = 1
    """Steps between log lines."""
    tracker: Literal["tensorboard", "wandb", "mlflow"] | None = None
    """`tensorboard`, `wandb` or `mlflow`. Install the extra of that name, as in `pip install '.[wandb]'`."""

    @model_validator(mode="after")
    def _can_meet(self) -> Self:
        if self.nodes > 1 and not self.leader:
            raise ValueError(
                "several `nodes` need `leader`, the HOST:PORT at which the others reach the first."
            )
        return self


class Gate(Settings):
    metric: str | None = None
    """`loss`. Retrieval: `ndcg@10`, `map`, `mrr@10`, `recall@100`. Rollouts with a scorer: `reward`, `loss`.
    Default: the first for its kind."""
    margin: float = 0.0
    """The candidate must be better by more than this, in the metric's units. Below 0, it may be a little
    worse."""
    significant: bool = False
    """The whole 95% interval must lie above the margin."""


class Schedule(Settings):
    cron: str | None = None
    """A cron line, such as `0 2 * * *`."""
    every: (
        Annotated[timedelta, Field(gt=timedelta(0)), WithJsonSchema({"type": ["number", "string"]})] | None
    ) = None
    """Or the seconds between runs."""
    timezone: str = "UTC"
    """That of the cron line."""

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
    """What to read. [Sources](data/sources.md) has the forms."""
    name: str | None = None
    """Its name in reports. Default: the path."""
    use: str | None = None
    """The source plugin. Default: by the path's scheme."""
    converter: PluginSpec | None = None
    """A [converter plugin](../how-to/write-a-plugin.md) that turns each raw record into records that the kind
    reads: its name, or a mapping with `use` and its own keys."""
    kind: str | None = None
    """Kinds mix if they are trained alike, as `chat` and `text` are. Default: the job's."""
    role: Role = "train"
    """`train`; `eval`, to score it whole in place of `holdout`; or
    [`exclude`](../how-to/remove-duplicates-and-test-data.md), to drop the records that overlap it."""
    weight: PositiveFloat | None = None
    """Its share of the tokens that are not padding. Give it on all training sources or on none."""
    max_invalid: Annotated[float, Field(ge=0, le=1)] | None = None
    """The job's key, for this source. Default: the job's."""
    max_depth: Annotated[int, Field(ge=1, le=400)] = 100
    """A record with more levels of nesting is invalid."""


class AugmentKeys(Settings):
    use: str
    """The augmenter."""
    variants: PositiveInt = 1
    """For a random one, how many seeded variants it makes of each record."""


class JobKeys(Settings):
    name: Annotated[str, Field(min_length=1)] | None = None
    """Names its current model and its deployments. Default: the file's name."""
    kind: str
    """`chat`, `text`, `retrieval`, `rollouts`, `music`, or a [plugin](plugins.md)."""
    model: Annotated[str, Field(min_length=1)]
    """A folder, a name on the Hugging Face hub, or a model in an object store."""
    seq_len: Annotated[int, Field(ge=2)] | None = None
    """Tokens in a row of a batch, or in a passage. Default: 2,048, for music 1,024, for retrieval 512; or the
    model's limit."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the order, augmentation, new weights and dropout."""
    sources: Annotated[list[Any], Field(min_length=1)]
    """A list of paths, or of mappings with the keys of a source."""
    augment: list[Any] = Field(default_factory=list)
    """Augmenters, applied in order: names, or mappings with `use`."""
    holdout: Share = 0.02
    """The share of records to hold out; 0 for none."""
    dedup: Dedup | None = None
    """`exact` keeps the first of equal records, across sources and layouts.
    [`near`](../how-to/remove-duplicates-and-test-data.md) also drops those that are nearly equal. `none`
    keeps all. Default: `exact`; for rollouts, `none`."""
    decontaminate: bool = False
    """Drops training records that [overlap](../how-to/remove-duplicates-and-test-data.md) held-out ones."""
    shuffle: bool = True
    """false keeps source order."""
    max_invalid: Annotated[float, Field(ge=0, le=1)] = 0.01
    """A source fails when its invalid records exceed both five and this share. 0 allows none."""
    train: dict[str, Any] = Field(default_factory=dict)
    """How to [train](training.md)."""
    ray: Annotated[str, Field(min_length=1)] | None = None
    """The address of a Ray cluster to prepare on. See [Scale](../how-to/scale-out.md)."""
    gate: Gate | None = None
    """What a model must beat to become current. See [the gate](../how-to/ship-only-better-models.md)."""
    schedule: Schedule | None = None
    """When [`serve` and `deploy`](../how-to/run-on-a-schedule.md) run it: a cron line, or a mapping."""
    notify: Annotated[str, Field(pattern=r"^[\w-]+/[\w-]+$")] | None = None
    """A Prefect notification block, as `TYPE/NAME`, to tell of failures and refusals."""
