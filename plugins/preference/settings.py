"""The job keys of the preference kind and of its objectives."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from headrace.plugin import Settings
from headrace.plugins.chat.settings import RenderingOptions
from headrace.plugins.language.settings import ReferenceSettings
from headrace.plugins.preference.layouts import FIELDS


class PreferenceOptions(RenderingOptions):
    """The keys that each source of feedback may set."""

    field_names = FIELDS


class PreferenceSettings(Settings):
    """The key under `train` that every objective for preferences has."""

    beta: PositiveFloat = 0.1
    """The [strength](training.md#preference-losses) with which `dpo` and `kto` hold the model to the
    reference. For `orpo`, the weight of the odds ratio."""


class DpoSettings(PreferenceSettings, ReferenceSettings):
    """The keys of `dpo`."""

    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """`sigmoid` is DPO's own loss. `ipo` aims at a fixed margin, and so overfits less."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of the pairs that are taken to be labelled the wrong way round."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of a cross-entropy term on the chosen replies, which keeps their likelihood from falling."""

    @model_validator(mode="after")
    def _check_smoothing(self) -> Self:
        if self.label_smoothing and self.loss == "ipo":
            raise ValueError("`label_smoothing` applies to `loss: sigmoid`, and not to `ipo`.")
        return self


class KtoSettings(PreferenceSettings, ReferenceSettings):
    """The keys of `kto`."""

    desirable_weight: PositiveFloat = 1.0
    """The weight of each chosen reply or thumb up."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of each rejected reply or thumb down. Set the two so that both sides weigh alike."""
