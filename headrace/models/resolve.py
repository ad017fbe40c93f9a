"""Finds a model's files, in a folder, in an object store or on the Hugging Face hub."""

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
from headrace.store.paths import StorePath, ensure_local_folder, job_folder, resolve_link, to_store_path
from headrace.strings.urls import scheme

# The metadata is the configuration, vocabulary and templates: small enough to fetch and hash on every run.
_METADATA_PATTERNS = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
_SAFETENSORS_PATTERN = "*.safetensors"
_PYTORCH_BIN_PATTERN = "pytorch_model*.bin"
# Copies for other runtimes, and what training left behind.
_IGNORED_PATTERNS = ["onnx/*", "openvino/*", "original/*", "runs/*", "checkpoint-*/*"]


@dataclass(frozen=True)
class Model:
    """A reference to the files of a `transformers` model, in a folder, in an object store or on the hub.

    It holds no tensors. Headrace creates it, and a plugin receives it as `job.base_model`, `Setup.model` or
    `Generation.model`. The metadata (configuration, vocabulary and templates) is always in `folder`. A hub
    model's weights are downloaded only when they are needed, so preparing data does not wait for them:

        hidden_size = model.config["hidden_size"]
        tokenizer = AutoTokenizer.from_pretrained(model.folder)
        module = AutoModel.from_pretrained(model.with_weights())

    `name`, `folder`, `config` and `with_weights` are stable. The other members and the constructor are for
    Headrace and its built-in plugins, and may change.
    """

    name: str
    """The name that the model was asked for by: a hub name, a path or a URL."""
    folder: Path
    """The local folder with the model's metadata. Use `with_weights` if the weights must be there too."""
    revision: str | None
    """The commit of a hub model, or None for any other model."""

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of `config.json`, or an empty dict if the model has no such file."""
        return self.read_json("config.json")

    def with_weights(self) -> Path:
        """Return `folder`, after downloading a hub model's weights and Python files into it."""
        if self.revision:
            self._download_weights(_SAFETENSORS_PATTERN)
            if not any(self.folder.glob(_SAFETENSORS_PATTERN)):
                self._download_weights(_PYTORCH_BIN_PATTERN)
        return self.folder

    # The remaining members are not stable.

    @property
    def location(self) -> str:
        """The name or path to pass to `from_pretrained`, together with `revision`."""
        return self.name if self.revision else str(self.folder)

    @property
    def text_config(self) -> dict[str, Any]:
        """`config`, with the keys of a multimodal model's language model on top."""
        return {**self.config, **(self.config.get("text_config") or {})}

    @property
    def context_length(self) -> int | None:
        """The context length in tokens, or None if the configuration does not state one."""
        config = self.text_config
        return config.get("max_position_embeddings") or config.get("n_positions")

    @cached_property
    def identity(self) -> str:
        """A hub model's commit, or else a digest of the metadata and weights, wherever they are."""
        return self.revision or self._digest(
            [*_METADATA_PATTERNS, _SAFETENSORS_PATTERN, _PYTORCH_BIN_PATTERN]
        )

    def metadata_digest(self) -> str:
        """Return a digest of the metadata files alone, for cache keys that do not depend on the weights."""
        return self._digest(_METADATA_PATTERNS)

    def read_json(self, name: str) -> dict[str, Any]:
        """Read one of the model's JSON files. Return an empty dict if the model has no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise JobError(f"model: {path} is not valid JSON: {error}.") from None

    def find_locally(self, identity: str) -> "Model":
        """Find this model again on the current machine, after the reference was sent from another one.

        `identity` is the one that the sender computed. Raise `JobError` if the files here differ from it.
        """
        name = self.name if self.revision or scheme(self.name) else str(self.folder)
        model = find_model(name, Path.cwd(), self.revision)
        if model.identity != identity:
            raise JobError(f"{name} on {os.uname().nodename} is not the model that the job began with.")
        return model

    def _download_weights(self, pattern: str) -> None:
        from huggingface_hub import snapshot_download

        snapshot_download(
            self.name,
            revision=self.revision,
            allow_patterns=[pattern, f"*/{pattern}", "*.py"],
            ignore_patterns=[*_IGNORED_PATTERNS, "consolidated*"],  # Mistral's second copy of the weights
            tqdm_class=progress.SilentTqdm,
        )

    def _digest(self, patterns: list[str]) -> str:
        """Hash the files that match one of `patterns`, in `folder` and in its direct subfolders."""
        paths = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        files = {path.relative_to(self.folder).as_posix(): path for path in paths if path.is_file()}
        return digest_value(
            {
                name: digest_file(path)
                for name, path in files.items()
                if any(fnmatch(path.name, pattern) for pattern in patterns)
                and not any(fnmatch(name, pattern) for pattern in [*_IGNORED_PATTERNS, ".*"])
            }
        )


def find_current_model(job_name: str, store_root: StorePath) -> Model:
    """Return the model that is current for a job. The result stays the same if another is promoted."""
    link = job_folder(store_root, job_name) / "current"
    if not link.exists():
        others = sorted(path.parent.name for path in store_root.glob("jobs/*/current"))
        raise JobError(
            f"model: the job '{job_name}' has no current model in {store_root}. "
            "Run it first, with the same store. `headrace promote` overrules a refusal by its gate."
            + f" These jobs have one: {', '.join(others)}."
            * bool(others)
        )
    return find_model(str(resolve_link(link)), Path.cwd())


def find_model(name: str, folder: Path, revision: str | None = None) -> Model:
    """Resolve `name` as a URL in an object store, else as a path relative to `folder`, else as a hub name.

    A model in an object store is copied to this machine. Of a hub model only the metadata is downloaded, at
    `revision` or else at the newest commit. Raise `JobError` if there is no such model, and `HeadraceError`
    if the hub fails for another reason.
    """
    if scheme(name):
        if not to_store_path(name).exists():
            raise JobError(f"model: there is no model at {name} that Headrace has saved.")
        return Model(name, ensure_local_folder(to_store_path(name)), None)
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
                allow_patterns=_METADATA_PATTERNS,
                ignore_patterns=_IGNORED_PATTERNS,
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
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise HeadraceError(f"Cannot fetch the model '{name}': {cause}") from error
    return Model(name, snapshot, snapshot.name)
