"""The records that are probably wrong, as they are stored, and the alarm for surprising data."""

from statistics import median
from typing import Literal

import msgspec
from msgspec import Struct

from headrace.runs.history import History
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned

SUSPECTS_FILE = "suspects.json"

Reason = Literal["high loss", "low score", "conflicting answers"]

_MAX_NIGHTS = 7
_MAX_SURPRISE_RATIO = 1.5
_MIN_RECORDS = 10


class Suspect(Struct):
    """One record of a ranking. Only the first few have their texts."""

    source: str
    record: str
    """Its origin, such as `data.jsonl:12`."""
    file: str
    line: int | None
    """Its line or row, if its origin has one."""
    reason: Reason
    detail: str
    loss: float | None = None
    """Its mean loss for each token, if it was scored by that."""
    prompt: str | None = None
    reference: str | None = None
    """Its last reply, or the text of a record that has none."""
    answer: str | None = None
    """The model's own reply to its prompt."""


class Surprise(Struct):
    """The mean loss of some records."""

    loss: float
    at_least: float
    """The lower end of its 95% confidence interval."""


class Suspects(Versioned):
    """The content of suspects.json, in a run's folder or an evaluation's."""

    judge: str | None
    """The run whose model has scored the records, or None for the base model."""
    scored: int
    surprise: Surprise | None
    suspects: list[Suspect]
    """The likeliest to be wrong comes first."""
    alarm: str | None = None


def save_suspects(folder: StorePath, suspects: Suspects) -> None:
    write_file(folder / SUSPECTS_FILE, msgspec.json.encode(suspects), durable=True)


def load_suspects(folder: StorePath) -> Suspects | None:
    path = folder / SUSPECTS_FILE
    return read_versioned(path, Suspects, cure="Remove it.") if path.exists() else None


def find_surprise_alarm(history: History, found: Suspects) -> str | None:
    """Compare the new records' loss with that of earlier nights, or else with the held-out loss."""
    usual = [record.surprise for record in history.runs() if record.surprise is not None][-_MAX_NIGHTS:]
    if not usual and found.judge and (record := history.record(found.judge)):
        usual = list(filter(None, [record.metrics["after"].get("loss")]))
    if not (usual and found.surprise and found.scored >= _MIN_RECORDS):
        return None
    if found.surprise.at_least <= _MAX_SURPRISE_RATIO * median(usual):
        return None
    return (
        f"The new records surprise the current model: their loss is {found.surprise.loss:.3g}, against "
        f"{median(usual):.3g} as a rule. `headrace suspects` ranks them."
    )
