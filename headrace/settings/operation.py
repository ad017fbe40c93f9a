"""The keys that say when a job runs, for how long, and who is told."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from headrace.settings.base import Settings

EventName = Literal[
    "promoted",
    "refused",
    "held",
    "rolled-back",
    "data-alarm",
    "exported",
    "export-failed",
    "failed",
    "skipped",
]

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MAX_DAYS = 365


def _parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = str(value).lower().replace(" ", "")
    text += "s" * bool(re.fullmatch(r"[\d.]+", text))
    part = r"([0-9]+(?:\.[0-9]+)?)([dhms])"
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(part, text))
    if re.sub(part, "", text) or not 0 < seconds <= _MAX_DAYS * _UNIT_SECONDS["d"]:
        raise ValueError(f"expected a time of up to {_MAX_DAYS}d, such as 6h, 1h30m or 45s, not {value!r}.")
    return timedelta(seconds=seconds)


Duration = Annotated[
    timedelta, BeforeValidator(_parse_duration), WithJsonSchema({"type": ["number", "string"]})
]


def _check_block_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+/[\w-]+", name):
        raise ValueError(f"expected a block's TYPE/NAME, such as slack-webhook/ml-team, not {name!r}.")
    return name


class Notify(Settings):
    """The keys under `notify`."""

    block: Annotated[str, AfterValidator(_check_block_name)]
    """The notification block, as `TYPE/NAME`."""
    events: tuple[EventName, ...] = ("refused", "held", "data-alarm", "export-failed", "failed", "skipped")
    """The [events](../how-to/operate-a-night.md#follow-events) to tell of. Default: all but `promoted`,
    `rolled-back` and `exported`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"block": value} if isinstance(value, str) else value


class Schedule(Settings):
    """The keys under `schedule`."""

    cron: str | None = None
    """A cron expression, such as `0 2 * * *`. Give this or `every`."""
    every: (
        Annotated[timedelta, Field(gt=timedelta(0)), WithJsonSchema({"type": ["number", "string"]})] | None
    ) = None
    """The number of seconds between runs."""
    timezone: str = "UTC"
    """The time zone of the cron expression."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"cron": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_cron_or_every(self) -> Self:
        if bool(self.cron) == bool(self.every):
            raise ValueError("give `cron`, or `every` in seconds.")
        if self.cron and len(self.cron.split()) not in (5, 6) and not self.cron.startswith("@"):
            raise ValueError(f"'{self.cron}' is not a cron line, such as '0 2 * * *'.")
        return self

    def __str__(self) -> str:
        return f"{self.cron} ({self.timezone})" if self.cron else f"every {self.every}"
