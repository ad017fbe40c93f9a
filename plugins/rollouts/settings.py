"""The job keys of the rollouts kind and of its objectives."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from headrace.plugin import Scorer, Settings
from headrace.plugin.registry import PluginRef
from headrace.plugins.chat.settings import RenderingOptions, RenderingSettings
from headrace.plugins.language.settings import ReferenceSettings
from headrace.plugins.rollouts.layouts import FIELDS
from headrace.settings.plugin_spec import PluginGroup, PluginSpec


class AdvantageSettings(RenderingSettings):
    """The keys at the top of a job that decide advantages, and which replies are trained."""

    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is subtracted from a reward to give its advantage. `mean` is the mean reward of its group, and
    `leave_one_out` is the mean of the group's other rewards."""
    divide_by_std: bool = False
    """Divides each advantage by the standard deviation of its group's rewards, taken over n, not n - 1."""
    minimal_advantage: float | None = None
    """Leaves out replies whose advantage is below this value, which may be negative."""
    drop_zero_advantage: bool = True
    """Leaves out replies whose advantage is 0, as in a group with equal rewards or with only one."""
    positive_only: bool = False
    """Leaves out replies whose advantage is 0 or negative."""


class RolloutSettings(AdvantageSettings):
    """Those keys, and the one for rollouts that others have sampled."""

    max_age: NonNegativeInt | None = None
    """Leaves out replies that were sampled by a policy more than this many steps old. For files, age is
    counted from the newest step in the source."""


class RolloutOptions(RenderingOptions):
    """The keys that each source of rollouts may set."""

    field_names = FIELDS

    call_statuses: list[str] = Field(default_factory=lambda: ["completed"])
    """In a record with `calls`, only the replies of calls with one of these statuses are trained."""


class LossSettings(ReferenceSettings):
    """The keys under `train` that every objective for rollouts has."""

    passing = ("scorer", "max_new_tokens")

    reduction: Literal["token", "sequence"] = "token"
    """How the tokens' losses are averaged. `token` takes the mean over the step's trained tokens. `sequence`
    takes the mean within each reply, and then the mean over the step's replies."""
    scorer: Annotated[PluginSpec | None, PluginGroup("scorer")] = None
    """A [scorer plugin](../how-to/write-a-plugin.md) that rates generated replies in evaluation. Give its
    name, or a mapping with `use` and its own keys."""
    max_new_tokens: PositiveInt = 256
    """The most tokens that evaluation generates, or `sample` draws, for one reply."""
    kl: NonNegativeFloat | None = Field(None, exclude_if=lambda value: value is None)
    """The weight of a [KL penalty](training.md#the-reference) against the reference. 0 only logs the
    divergence. Default: no reference is used."""

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        if self.reference and self.kl is None:
            raise ValueError("`reference` is used only by the KL penalty, so set `kl`.")
        return self


class RatioMask(Settings):
    """The keys under `train.ratio_mask`."""

    cap: PositiveFloat = 4
    """For a reply of age 0, how many times further from 1 the mask's bounds lie than `clip_ratio`'s."""
    decay: NonNegativeFloat = 0
    """How fast the mask's bounds close in on 1 as a reply ages. Their distance from 1 is multiplied by
    exp(-age x decay), with the age in steps."""


class PolicySettings(LossSettings):
    """The keys under `train` of the objectives that use the importance ratio."""

    clip_ratio: tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=1)]] = (0.8, 1.3)
    """The lower and upper bound to which `grpo` and `gspo` clip the importance ratio. `ratio_mask` derives
    its bounds from these too."""
    ratio_mask: RatioMask | None = None
    """Gives no loss to a token whose importance ratio is above 1 + (high - 1) w if its advantage is positive,
    or below 1 - (1 - low) w if it is negative. Here low and high are `clip_ratio`, and w is `cap` x exp(-age
    x `decay`). `{}` turns the mask on with its defaults."""


def find_scorer(spec: PluginSpec, folder: Path) -> PluginRef[Scorer]:
    """Import the plugin that `train.scorer` names, with its settings. `folder` is the job's."""
    return PluginRef.from_spec("scorer", spec, folder, ("train", "scorer"))
