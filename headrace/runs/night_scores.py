"""The score of each held-out record on each night, kept in the job's folder so that `gc` leaves it."""

import logging

import msgspec
from msgspec import Struct

from headrace.errors import DamagedFileError
from headrace.runs.history import History
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned

log = logging.getLogger(__name__)


class Series(Struct):
    """One metric on the units that neither the new nor the current model saw. Arrays are little-endian."""

    metric: str
    source: str | None
    """None for all sources together."""
    keys: bytes
    """The sorted keys of the units, as uint64. The other arrays are float64."""
    weights: bytes
    new: bytes
    """The totals of the run's model."""
    current: bytes = b""
    """The totals of the model that was current, if it was scored."""


class NightScores(Versioned):
    """The content of scores/RUN.json in a job's folder."""

    scoring: str
    """A digest of what a score depends on besides its model and its record, such as the tokenizer."""
    series: list[Series]


def save_night_scores(history: History, run: str, scores: NightScores) -> None:
    """Save a run's scores unless it has some, which are those of its own night."""
    if read_night_scores(history, run) is None:
        write_file(_path(history, run), msgspec.json.encode(scores), durable=True)


def read_night_scores(history: History, run: str) -> NightScores | None:
    """Return a run's scores, or None if it has none, as in release 0.1.0 or with nothing held out."""
    try:
        return read_versioned(_path(history, run), NightScores, cure="Remove it.")
    except FileNotFoundError:
        return None
    except DamagedFileError as error:
        log.warning("The history's charts lack the run %s: %s", run, error)
        return None


def _path(history: History, run: str) -> StorePath:
    return history.folder / "scores" / f"{run}.json"
