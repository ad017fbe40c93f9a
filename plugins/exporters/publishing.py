"""The base of the exporters that publish files: the model, its adapter, or a converted copy."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from headrace.errors import JobError
from headrace.plugin import Exporter, Release, Settings
from headrace.plugin.job_info import JobInfo
from headrace.settings.base import suggest
from headrace.store.paths import ensure_local_folder, to_store_path

_OWN_FILES = ("model", "adapter")
_CHAINED = (
    "with `start_from: current`, an adapter fits only the model of the night before, and not the base model. "
    "Publish the whole model."
)


class PublishSettings(Settings):
    """The keys that `copy` and `hub` share."""

    what: str = "model"
    """`model`, its LoRA `adapter`, or the name of an earlier `gguf` or `onnx` export."""


class PublishingExporter(Exporter):
    """A subclass publishes the result of `list_files`."""

    Settings: ClassVar[type[PublishSettings]] = PublishSettings

    def check_order(self, converters: Sequence[str]) -> None:
        if self.settings.what not in (known := (*_OWN_FILES, *converters)):
            raise ValueError(
                f"`what: {self.settings.what}` names no conversion that is listed before this export. "
                f"{suggest(self.settings.what, known)}"
            )

    def check(self, job: JobInfo) -> None:
        if self.settings.what == "adapter" and not job.training.lora:
            raise JobError("`what: adapter` needs `train.lora`.")
        if self.settings.what == "adapter" and job.training.start_from == "current":
            raise JobError(_CHAINED)

    def list_files(self, release: Release) -> dict[str, Path]:
        """Return the local files to publish, by their relative names. The model's card is among them."""
        what = self.settings.what
        if what in _OWN_FILES:
            root = release.model if what == "model" else release.model / what
        elif what in release.exports:
            root = ensure_local_folder(to_store_path(str(release.exports[what].folder)))
        else:
            raise JobError(f"it publishes the export {what}, which has failed.")
        if not root.is_dir():
            raise JobError(f"the run {release.run} was trained without LoRA, so it has no adapter.")
        if what == "adapter" and release.is_continued:
            raise JobError(_CHAINED)
        if what == "adapter" and any(release.model.glob("*_Dense")):
            raise JobError(
                "an adapter lacks an embedder's dense layers, such as that of `train.whiten`. "
                "Publish the whole model."
            )
        paths = (path for path in sorted(root.rglob("[!.]*")) if path.is_file())
        files = {path.relative_to(root).as_posix(): path for path in paths}
        for name in ("README.md", *["chat_template.jinja"] * (what == "adapter")):
            if (release.model / name).exists():
                files[name] = release.model / name
        return files
