"""The record of a job's exports, which says what is still to be delivered."""

import logging

import msgspec
from msgspec import Struct

from headrace.errors import DamagedFileError
from headrace.runs.history import History
from headrace.store.paths import write_file
from headrace.store.versions import Versioned, read_versioned

log = logging.getLogger(__name__)


class ExportRecord(Struct):
    """The last success of one entry of `export`."""

    run: str
    key: str
    """A digest of the entry, the promotion and the earlier entries' results. Empty after a later failure."""
    path: str
    agreement: float | None
    folder: str | None


class _ExportLog(Versioned):
    exports: dict[str, ExportRecord]


def read_exports(history: History) -> dict[str, ExportRecord]:
    """Return the last success of each export, by its name."""
    path = history.folder / "exports.json"
    try:
        return read_versioned(path, _ExportLog).exports
    except FileNotFoundError:
        return {}
    except DamagedFileError:
        log.warning("%s is damaged, so every export runs again.", path)
        return {}


def find_behind(history: History, names: list[str]) -> list[str]:
    """Return those of the named exports that do not have the current model, or have failed since."""
    current = history.current
    up_to_date = {
        name for name, record in read_exports(history).items() if record.key and record.run == current
    }
    return [name for name in names if current and name not in up_to_date]


def save_exports(history: History, exports: dict[str, ExportRecord]) -> None:
    write_file(history.folder / "exports.json", msgspec.json.encode(_ExportLog(exports)), durable=True)
