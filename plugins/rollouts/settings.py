"""The rollouts keys of a job."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from headrace.plugin import Scorer, Settings
from headrace.plugin.registry import PluginRef
from headrace.plugins.chat.settings import RenderingOptions, RenderingSettings
from headrace.plugins.fields import check_fields
from headrace.plugins.rollouts.layouts import FIELDS
from headrace.settings.plugin_spec import PluginGroup, PluginSpec


class RolloutSettings(RenderingSettings):
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """`leave_one_out` takes the mean of the others."""
    divide_by_std: bool = False
    """Divides by the group's standard deviation (over n, not n - 1)."""
    minimal_advantage: float | None = None
    """Leaves out replies with an advantage below this signed value."""
    drop_zero_advantage: bool = True
    """Leaves out replies with an advantage of 0, as in a group of one."""
    positive_only: bool = False
    """Leaves out replies with an advantage at or below 0."""
    max_age: NonNegativeInt | None = None
    """Leaves out replies whose policy is more steps behind. In a file, the newest step is the present."""


class RolloutOptions(RenderingOptions):
    call_statuses: list[str] = Field(default_factory=lambda: ["completed"])
    """The statuses of the calls whose replies are trained."""

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, FIELDS)


class LossSettings(Settings):
    passing = ("scorer", "max_new_tokens")

    reduction: Literal["token", "sequence"] = "token"
    """The mean over the step's trained tokens. `sequence` takes the mean of each reply's mean."""
    scorer: Annotated[PluginSpec | None, PluginGroup("scorer")] = None
    """A [scorer plugin](../how-to/write-a-plugin.md) for evaluation: its name, or a mapping with `use` and
    its own keys."""
    max_new_tokens: PositiveInt = 256
    """The longest reply that evaluation generates."""


class RatioMask(Settings):
    cap: PositiveFloat = 4
    """c."""
    decay: NonNegativeFloat = 0
    """d is exp(-age x decay)."""


class PolicySettings(LossSettings):
    clip_ratio: tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=1)]] = (0.8, 1.3)
    """The bounds of the clip."""
    ratio_mask: RatioMask | None = None
    """Masks tokens with A > 0 and r > 1 + 0.3 c d, or A < 0 and r < 1 - 0.2 c d, where 0.3 and 0.2 follow
    `clip_ratio`. `{}` takes the defaults."""


def find_scorer(spec: PluginSpec, folder: Path) -> PluginRef[Scorer]:
    """Import the plugin that `train.scorer` names, with its settings. `folder` is the job's."""
    return PluginRef.from_spec("scorer", spec, folder, ("train", "scorer"))
