"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace import progress
from headrace.errors import HeadraceError, JobError
from headrace.store.hashing import digest_file, digest_value
from headrace.store.paths import local_folder, to_store_path
from headrace.strings.urls import scheme

# Configuration, vocabulary and templates: small enough to fetch and hash on every run.
_DESCRIPTION = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "original/*", "runs/*", "checkpoint-*/*"]
_WEIGHTS = ["*.safetensors", "pytorch_model*.bin"]


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path
    """Holds the model's description. A hub model's weights arrive when `transformers` loads them."""
    revision: str | None
    """The hub's commit, or None for a local folder."""

    @property
    def location(self) -> str:
        """What `from_pretrained` takes, along with `revision`."""
        return self.name if self.revision else str(self.folder)

    def here(self, identity: str) -> "Model":
        """The same model, on a machine that it has been sent to."""
        name = self.name if self.revision or scheme(self.name) else str(self.folder)
        if (found := find_model(name, Path.cwd(), self.revision)).identity != identity:
            raise JobError(f"{name} on {os.uname().nodename} is not the model that the job began with.")
        return found

    def with_weights(self) -> Path:
        """The folder, once the weights and any code are in it too."""
        if self.revision:
            from huggingface_hub import snapshot_download

            for weights in _WEIGHTS:  # the older format only where there is no other
                if not any(self.folder.glob("*.safetensors")) or weights == _WEIGHTS[0]:
                    wanted = [weights, f"*/{weights}", "*.py"]
                    snapshot_download(
                        self.name,
                        revision=self.revision,
                        allow_patterns=wanted,
                        ignore_patterns=_OTHER_RUNTIMES,
                        tqdm_class=progress.SilentTqdm,
                    )
        return self.folder

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    @property
    def context(self) -> int | None:
        """The most positions that it takes, if its configuration says."""
        config = {**self.config, **(self.config.get("text_config") or {})}
        return config.get("max_position_embeddings") or config.get("n_positions")

    def json(self, name: str) -> dict[str, Any]:
        """One of its files, or nothing if it lacks that."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise JobError(f"model: {path} is not valid JSON: {error}.") from None

    def description_digest(self) -> str:
        return self._digest(_DESCRIPTION)

    @cached_property
    def identity(self) -> str:
        """Changes with the weights, and not with the folder's path."""
        return self.revision or self._digest(_DESCRIPTION + _WEIGHTS)

    def _digest(self, patterns: list[str]) -> str:
        found = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        names = {path.relative_to(self.folder).as_posix(): path for path in found if path.is_file()}
        return digest_value(
            {
                name: digest_file(path)
                for name, path in names.items()
                if any(fnmatch(path.name, pattern) for pattern in patterns)
                and not any(fnmatch(name, pattern) for pattern in [*_OTHER_RUNTIMES, ".*"])
            }
        )


def find_model(name: str, folder: Path, revision: str | None = None) -> Model:
    """Looks for `name` in an object store, as a folder relative to `folder`, and then on the hub."""
    if scheme(name):
        if not to_store_path(name).exists():
            raise JobError(f"model: there is no model at {name} that Headrace has saved.")
        return Model(name, local_folder(to_store_path(name)), None)
    local = folder / Path(name).expanduser()
    if local.is_dir():
        return Model(name, local.resolve(), None)

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    try:
        snapshot = Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=_DESCRIPTION,
                ignore_patterns=_OTHER_RUNTIMES,
                tqdm_class=progress.SilentTqdm,
            )
        )
    except HFValidationError:
        raise JobError(f"model: there is no folder {local}, and '{name}' is not a hub name.") from None
    except Exception as error:
        causes = (error, error.__cause__)
        statuses = [getattr(getattr(cause, "response", None), "status_code", None) for cause in causes]
        if {401, 403, 404} & set(statuses) or isinstance(error.__cause__, OfflineModeIsEnabled):
            raise JobError(
                f"model: '{name}' is neither a folder nor a model that the Hugging Face hub offers you. "
                "Check the name, and for a private or gated model set HF_TOKEN."
            ) from None
        raise HeadraceError(f"Cannot fetch the model '{name}': {str(error).splitlines()[0]}") from error
    return Model(name, snapshot, snapshot.name)
