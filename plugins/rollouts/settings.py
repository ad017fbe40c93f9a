"""The rollouts keys of a job. docs/rollouts.md describes them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from headrace.plugin import Settings
from headrace.plugins.chat.rendering import RenderingOptions, RenderingSettings
from headrace.plugins.fields import check_fields
from headrace.plugins.rollouts.layouts import FIELDS


class RolloutSettings(RenderingSettings):
    baseline: Literal["mean", "leave_one_out"] = "mean"
    divide_by_std: bool = False
    minimal_advantage: float | None = None
    drop_zero_advantage: bool = True
    positive_only: bool = False
    max_age: NonNegativeInt | None = None


class RolloutOptions(RenderingOptions):
    call_statuses: list[str] = Field(default_factory=lambda: ["completed"])

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, FIELDS)


class LossSettings(Settings):
    passing = ("scorer", "max_new_tokens")

    reduction: Literal["token", "sequence"] = "token"
    scorer: str | None = None
    max_new_tokens: PositiveInt = 256


class RatioMask(Settings):
    cap: PositiveFloat = 4
    decay: NonNegativeFloat = 0


class PolicySettings(LossSettings):
    clip_ratio: tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=1)]] = (0.8, 1.3)
    ratio_mask: RatioMask | None = None
