"""The digests of a trained model's files, which are checked before it is trained from, scored or promoted."""

from contextlib import suppress
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from headrace.errors import CorruptFileError, DamagedFileError
from headrace.models.resolve import Model
from headrace.store.hashing import digest_file
from headrace.store.paths import StorePath, ensure_local_folder, write_file
from headrace.store.versions import Versioned, read_versioned
from headrace.strings.urls import scheme

_DIGESTS_FILE = ".digests.json"
"""It is hidden, so that it is no part of `Model.identity`."""
_CARD = "README.md"
"""It is written later, and again with each decision."""
_CURE = (
    "Restore the folder from a copy, or make another model current with `headrace promote`. If the data and "
    "the settings are still those of its run, you can also remove the folder to have it trained again."
)


class _Digests(Versioned):
    digests: dict[str, str]
    """By the file's path within the model's folder."""


def save_digests(folder: Path) -> None:
    """Write the digests of the files that a learner has just saved in `folder`."""
    files = {
        path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
    }
    digests = {name: digest_file(path) for name, path in files.items() if name != _CARD}
    write_file(folder / _DIGESTS_FILE, msgspec.json.encode(_Digests(digests)), durable=True)


def verify_model(model: StorePath) -> None:
    """Raise `DamagedFileError` unless the model of a run is as it was saved."""
    try:
        folder = ensure_local_folder(model)
    except CorruptFileError as error:
        raise DamagedFileError(f"The model {model} is damaged: {error} {_CURE}") from None
    path = folder / _DIGESTS_FILE
    if not path.exists():
        _adopt(folder)
        return
    if_edited = f"If you have changed the model on purpose, remove {path}."
    saved = read_versioned(path, _Digests, cure="Remove it to accept the model's files as they are.")
    for name, expected in saved.digests.items():
        if not (folder / name).is_file():
            raise DamagedFileError(f"The model {folder} is damaged: {name} is missing. {_CURE} {if_edited}")
        if digest_file(folder / name) != expected:
            raise DamagedFileError(
                f"The model {folder} is damaged: {name} does not match its digest. {_CURE} {if_edited}"
            )


def verify_if_trained(model: Model) -> None:
    """Verify any model that lies in a store. A copy elsewhere is its user's to change."""
    if scheme(model.name) or (model.folder.name == "model" and model.folder.with_name("run.json").exists()):
        verify_model(model.folder)


def _adopt(folder: Path) -> None:
    """Give digests to a model that has none, such as one of release 0.1.0, unless it is plainly truncated."""
    for weights in folder.rglob("*.safetensors"):
        try:
            with safe_open(weights, "np"):  # this checks the file's size against its header
                pass
        except SafetensorError as error:
            raise DamagedFileError(
                f"The model {folder} is damaged: {weights.name}: {error}. {_CURE}"
            ) from None
    with suppress(OSError):  # a machine that only serves may have the store read-only
        save_digests(folder)
