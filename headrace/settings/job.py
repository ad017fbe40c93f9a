"""The engine's keys in a job file. Plugins bring their own."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from headrace.settings.base import Settings
from headrace.settings.operation import Duration, Notify, Schedule
from headrace.settings.plugin_spec import PluginSpec
from headrace.settings.where import Condition

Fraction = Annotated[float, Field(ge=0, lt=1)]
Role = Literal["train", "eval", "exclude"]
Dedup = Literal["none", "exact", "near"]
HoldoutBy = Literal["topic", "record"]
Precision = Literal["fp32", "bf16", "fp16"]
PrecisionSetting = Literal["auto", Precision]

MIN_STEPS = 20
"""A run that its epochs end sooner than this gets a warning."""


class Lora(Settings):
    """The keys under `train.lora`."""

    rank: PositiveInt = 16
    """The rank of the adapter's matrices."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by `alpha / rank`. Default: twice the rank."""
    dropout: Fraction = 0.0
    """The dropout probability on the adapter's input."""
    modules: list[str] | None = None
    """The names of the layers to adapt. Default: all linear layers."""


class Training(Settings):
    """The keys under `train` that decide the trained weights. Changing one starts a new run."""

    objective: str | None = None
    """An objective [plugin](plugins.md). Default: the kind's."""
    steps: PositiveInt | None = None
    """The number of optimizer steps. Give this or `epochs`."""
    epochs: PositiveInt | None = None
    """The number of passes over every source. Default: 1."""
    rows_per_step: PositiveInt = 8
    """The global batch size, in packed rows of `seq_len` tokens on all ranks together. For retrieval and
    reranking it counts queries, and with `sample` prompts. A row of preferences has twice `seq_len`."""
    lr: PositiveFloat | None = None
    """AdamW's peak learning rate. Default: 2e-5; 2e-4 with LoRA or random weights; 1e-3 for music; for
    preferences 5e-6, or 5e-5 with LoRA."""
    warmup: Fraction = 0.05
    """The fraction of the steps over which the learning rate rises to its peak."""
    decay: Literal["cosine", "linear", "none"] = "cosine"
    """How the learning rate falls after the warmup: `cosine`, `linear` or `none`."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay. It applies to matrices, and not to biases or norms."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's betas."""
    clip: PositiveFloat | None = 1.0
    """The maximum gradient norm, or null for no clipping."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`pretrained` loads the model's weights. `random` trains from scratch, and needs only its configuration
    and tokenizer."""
    start_from: Literal["base", "current"] = "base"
    """`base` starts every run from the job's `model`. `current` continues from the job's [current
    model](../how-to/ship-only-better-models.md)."""
    replay: Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)] | None = None
    """With `start_from: current`, trains only on [the new records](replay.md), and this many old ones for
    each. Default: every run trains on all records."""
    update_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """How much of a run's change to the weights [is kept](replay.md#the-kept-update). Default: all; on a
    night with `replay`, from a half, to all of it if every old record is replayed."""
    lora: Lora | None = None
    """Trains a LoRA adapter in place of the full weights. `{}` takes the defaults."""
    precision: PrecisionSetting | None = None
    """The [precision](hardware.md#precision) to train and score in: `fp32`, `bf16`, `fp16`, or `auto` for the
    fastest on the hardware. Default: `bf16` on a GPU that has it, and else `fp32`."""
    save_precision: Precision | None = None
    """The precision of the [saved model](hardware.md#the-saved-precision). Default: the base model's, or
    `fp32` if rounding would lose over a tenth of the update."""
    quantize: Literal["nf4"] | None = None
    """`nf4` holds the frozen weights in 4 bits while `lora` trains ([QLoRA](hardware.md#quantization))."""
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw`, or `adamw_8bit`, whose state takes a quarter of the memory."""
    keep: Literal["last", "best"] | None = None
    """The checkpoint that becomes the model. `best` is the one that scored best on the [validation
    split](held-out.md#the-validation-split). Default: `last`; with `patience`, `best`."""
    patience: PositiveInt | None = None
    """Stops training after this many evaluations on the validation split without a new best score."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give `steps` or `epochs`, not both.")
        if self.replay is not None and self.start_from != "current":
            raise ValueError(
                "`replay` adds to what the current model has learnt, so set `start_from: current`."
            )
        if self.lora and self.init == "random":
            raise ValueError("`lora` freezes the base weights, so it cannot go with `init: random`.")
        if self.quantize and not self.lora:
            raise ValueError(
                "`quantize` freezes the weights, so it needs an adapter to train. Add `lora: {}`."
            )
        return self

    @property
    def max_epochs(self) -> int | None:
        """The number of epochs after which training ends, or None if `steps` ends it."""
        return None if self.steps else self.epochs or 1

    @property
    def keeps_best(self) -> bool:
        return self.keep == "best" or (self.keep is None and self.patience is not None)

    @property
    def validates(self) -> bool:
        """Whether scores on the validation split decide which model the run gives."""
        return self.keep == "best" or self.patience is not None

    @property
    def peak_lr(self) -> float:
        return self.lr or (2e-4 if self.lora or self.init == "random" else 2e-5)


class Cadence(Settings):
    """The keys under `train` that decide which run a night starts. Changing one retrains nothing."""

    min_new: PositiveInt | None = None
    """[Skips a night](replay.md#nights-with-too-little) with fewer records that are new to the current model.
    Default: none is skipped."""
    full_every: PositiveInt | None = None
    """With `start_from: current`, every run of this number [starts from the base
    model](replay.md#full-retraining) and trains on all records. Default: never."""


class Execution(Settings):
    """The keys under `train` that decide only how the work is done. An unfinished run may change them."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu`, `cuda`, or `auto`, which takes CUDA if it is available."""
    devices: PositiveInt = 1
    """The number of ranks on each node: GPUs, or processes on the CPU."""
    nodes: PositiveInt = 1
    """The number of machines to train on."""
    leader: Annotated[str, Field(pattern=r"^\S+:\d+$")] | None = None
    """With several nodes, the `HOST:PORT` at which the others reach the node that runs the training task."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """With `ddp`, each rank holds the whole model. `fsdp` shards the weights, gradients and optimizer
    state."""
    micro_rows: PositiveInt | None = None
    """The micro-batch size, in rows for each forward pass. Default: a [size that fits](hardware.md#passes),
    which may be less than a row."""
    activation_checkpointing: bool = False
    """Saves memory by recomputing activations in the backward pass. Left out, it is on only for the passes
    that would not fit otherwise."""
    checkpoint_every: PositiveInt = 100
    """The number of steps between checkpoints."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints to keep."""
    eval_every: PositiveInt | None = None
    """The number of steps between evaluations during training. The model is always evaluated before and
    after. Default: none; with `keep: best` or `patience`, a tenth of the run."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens that evaluation generates for one reply. Default: 256, or twice the length of the reply
    in the data if that is more."""
    log_every: PositiveInt = 1
    """The number of steps between log lines."""
    tracker: Literal["tensorboard", "wandb", "mlflow"] | None = None
    """Also sends metrics to `tensorboard`, `wandb` or `mlflow`. Install the extra of that name, as in `pip
    install '.[wandb]'`."""

    @model_validator(mode="after")
    def _check_leader(self) -> Self:
        if self.nodes > 1 and not self.leader:
            raise ValueError(
                "several `nodes` need `leader`, the HOST:PORT at which the others reach the first."
            )
        return self

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def may_checkpoint(self) -> bool:
        """Whether activation checkpointing may be turned on, which only an explicit `false` forbids."""
        return self.activation_checkpointing or "activation_checkpointing" not in self.model_fields_set


class Check(Settings):
    """The keys under `gate`, or in each entry if that is a list."""

    metric: str | None = None
    """The metric to compare: that of one of the `scorers`; `reward` with `sample` or `train.scorer`;
    `loss`; for preferences `preference_accuracy`, `likelihood_accuracy`, `margin` or `reply_length`; for
    retrieval and reranking `ndcg@10`, `map`, `mrr@10` or `recall@100`.
    Default: the first of them that the job has."""
    source: str | None = None
    """The name of the source whose held-out records are checked. Default: all together."""
    margin: float = 0.0
    """The new model must be better by more than this, in the metric's units. A negative margin lets it be
    that much worse than the best model promoted so far."""
    significant: bool = False
    """Requires the whole 95% confidence interval of the gain to lie above the margin, and at least 10
    independent records."""
    at_most: float | None = None
    """The highest score that passes. A check with a bound compares with no model, unless it also sets
    `margin` or `significant`."""
    at_least: float | None = None
    """The lowest score that passes."""
    tolerance: Annotated[float, Field(ge=0, le=1)] = 0.05
    """A score is plainly worse if its whole interval lies beyond this fraction of the current model's score.
    A check that sets only this and `source` asks for no gain."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.at_most is not None and self.at_least is not None and self.at_least > self.at_most:
            raise ValueError("`at_least` is above `at_most`, so no model could pass.")
        return self

    @property
    def has_margin(self) -> bool:
        """Whether the job states the margin."""
        return "margin" in self.model_fields_set

    @property
    def needs_gain(self) -> bool:
        """Whether the new model must beat another by the margin."""
        has_bound = self.at_most is not None or self.at_least is not None
        has_source_tolerance = self.source is not None and "tolerance" in self.model_fields_set
        return self.has_margin or self.significant or not (has_bound or has_source_tolerance)


class Expect(Settings):
    """The keys under a source's `expect`."""

    max_dropped: Annotated[float, Field(ge=0, le=1)] | None = None
    """The largest fraction of its records that may be dropped, for any reason."""
    min_records: PositiveInt | None = None
    """The fewest usable records that it may have, held-out ones included."""
    max_stale_days: PositiveFloat | None = None
    """The most days that may pass after a preparation last found a new record in it."""


class SourceKeys(Settings):
    """The keys that every entry of `sources` has."""

    path: Annotated[str, Field(min_length=1)]
    """The file, folder, glob or URL to read. [Sources](data/sources.md) lists the forms."""
    name: str | None = None
    """The source's name in reports. Default: the path."""
    use: str | None = None
    """The source plugin that reads it. Default: by the path's scheme."""
    converter: PluginSpec | None = None
    """A [converter plugin](../how-to/write-a-plugin.md) that turns each raw record into records that the kind
    reads: its name, or a mapping with `use` and its own keys."""
    where: dict[str, Condition] = Field(default_factory=dict)
    """[Conditions](data/sources.md#choosing-records) that a record must meet to be kept, by key, as in
    `{thumbs: up, rating: {at_least: 4}}`."""
    ignore: list[str] = Field(default_factory=list)
    """The [unread keys](data/sources.md#unread-keys) not to report, as in `[id, usage, "*.citations"]`."""
    kind: str | None = None
    """The kind of this source's data. Kinds can be mixed if they share an objective, as `chat` and `text` do.
    Default: the job's."""
    role: Role = "train"
    """`train` trains on the source. `eval` holds all of it out, in place of `holdout`.
    [`exclude`](../how-to/remove-duplicates-and-test-data.md) drops the training records that overlap it."""
    weight: PositiveFloat | None = None
    """The source's relative share of the training tokens, padding aside. Give it on all training sources or
    on none."""
    max_invalid: Annotated[float, Field(ge=0, le=1)] | None = None
    """Overrides the job's `max_invalid` for this source. Default: the job's."""
    max_depth: Annotated[int, Field(ge=1, le=400)] = 100
    """A record with more levels of nesting than this is invalid."""
    expect: Expect = Field(default_factory=Expect)
    """[Limits](../how-to/watch-your-data.md) that fail the job before training."""


class FilterKeys(Settings):
    """The keys that every entry of `filters` has."""

    use: str
    """The name of the filter plugin."""


class AugmentKeys(Settings):
    """The keys that every entry of `augment` has."""

    use: str
    """The name of the augmenter plugin."""
    variants: PositiveInt = 1
    """How many seeded variants a random augmenter makes of each record."""


class ScorerKeys(Settings):
    """The keys that every entry of `scorers` has."""

    use: str
    """The name of the scorer plugin."""
    name: str | None = None
    """The name of its metric. Default: the value of `use`."""
    weight: float = 1.0
    """With `sample`, the factor on its score in the reward. With 0, the scorer is only evaluated."""


class ExportKeys(Settings):
    """The keys that every entry of `export` has."""

    use: str
    """The name of the exporter plugin."""
    name: Annotated[str, Field(pattern=r"^[\w-]{1,60}$")] | None = None
    """Its name in results and in the store. Default: the value of `use`, and for a second one `USE-2`."""


class JobKeys(Settings):
    """The keys at the top of a job file."""

    name: Annotated[str, Field(min_length=1)] | None = None
    """The job's name, which its current model and its deployments take. Default: the file's name."""
    kind: str
    """The kind of data: `chat`, `text`, `preference`, `rollouts`, `retrieval`, `reranking`, `music`, or a
    [plugin](plugins.md)."""
    model: Annotated[str, Field(min_length=1)]
    """The base model: a folder, a name on the Hugging Face hub, a model in an object store, or `job:NAME` for
    the [current model of another job](../how-to/train-on-preferences.md#follow-another-job)."""
    seq_len: Annotated[int, Field(ge=2)] | None = None
    """The number of tokens in a packed row, for retrieval in a passage, and for reranking in a pair. Default:
    2,048, for music 1,024, for retrieval and reranking 512; or the model's limit."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the order of samples, augmentation, new weights and dropout."""
    sources: Annotated[list[Any], Field(min_length=1)]
    """The data: a list of paths, or of mappings with the keys of a source."""
    filters: list[PluginSpec] = Field(default_factory=list)
    """The filters that drop or rewrite the records of every split, such as [`redact`](personal-data.md) or
    [your own](../how-to/write-a-plugin.md#filter-or-clean-records): names, or mappings with `use`."""
    augment: list[Any] = Field(default_factory=list)
    """The augmenters to apply, in order: names, or mappings with `use`."""
    holdout: Fraction = 0.02
    """The fraction of records to hold out for evaluation, or 0 for none."""
    holdout_by: HoldoutBy | None = None
    """`topic` keeps records that are [about the same thing](held-out.md#topics) in one split. `record` splits
    conversations one by one. Default: `topic`; `record` for a job that release 0.1.0 has prepared or run."""
    dedup: Dedup | None = None
    """`exact` keeps the first of equal records, across sources and layouts.
    [`near`](../how-to/remove-duplicates-and-test-data.md) also drops those that are nearly equal. `none`
    keeps all. Default: `exact`; for rollouts, `none`."""
    decontaminate: bool = False
    """Drops training records that [overlap](../how-to/remove-duplicates-and-test-data.md) held-out ones."""
    shuffle: bool = True
    """With `false`, samples are trained in source order."""
    max_invalid: Annotated[float, Field(ge=0, le=1)] = 0.01
    """A source fails if it has more than five invalid records and they exceed this fraction. 0 allows
    none."""
    train: dict[str, Any] = Field(default_factory=dict)
    """The [training](training.md) keys."""
    scorers: list[PluginSpec] = Field(default_factory=list)
    """The [scorers](scorers.md) that rate the model's held-out replies: names, or mappings with `use`."""
    ray: Annotated[str, Field(min_length=1)] | None = None
    """The address of a Ray cluster to prepare on. See [Scale out](../how-to/scale-out.md)."""
    gate: Check | list[Check] | Literal[False] | None = None
    """What a new model must achieve to become current: a check, or a list that must all pass. Without it,
    only a model that is plainly worse than the current one is refused, and with `false` none. See [the
    gate](../how-to/ship-only-better-models.md)."""
    schedule: Schedule | None = None
    """When [`serve` and `deploy`](../how-to/run-on-a-schedule.md) run the job: a cron expression, or a
    mapping."""
    notify: Notify | None = None
    """The Prefect notification block that [tells of a night](../how-to/operate-a-night.md#get-notified): its
    `TYPE/NAME`, or a mapping."""
    time_limit: Duration | None = None
    """The [longest time](../how-to/operate-a-night.md#set-a-time-limit) that one run may take, such as
    `6h` or `1h30m`, or in seconds."""
    export: list[PluginSpec] = Field(default_factory=list)
    """The [exporters](exporters.md) that deliver the current model, in order: names, or mappings with
    `use`."""
