"""The job key that all objectives with a reference model share."""

from typing import Annotated

from pydantic import Field

from headrace.plugin import Settings


class ReferenceSettings(Settings):
    """The key under `train` that names the reference."""

    # It is left out of a dump unless it is set, since an objective's keys are part of an evaluation's key.
    reference: Annotated[str, Field(min_length=1)] | None = Field(
        None, exclude_if=lambda value: value is None
    )
    """The [reference model](training.md#the-reference), in any form that `model` takes. Default: the model
    that the run starts from."""
