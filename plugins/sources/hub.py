"""The source for datasets on the Hugging Face hub. It downloads their files, and reads them as they are."""

import re
from typing import Any
from urllib.parse import unquote

from headrace.errors import HeadraceError, JobError
from headrace.plugin import SourceContext
from headrace.plugins.sources import splits
from headrace.plugins.sources.archives import has_archive_suffix
from headrace.plugins.sources.dataset_layout import (
    Selection,
    describe_parquet_export,
    match_files,
    select_files,
)
from headrace.plugins.sources.discovery import expand, is_data_file
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File

_HUB_PATH = re.compile(
    r"hf://(?:datasets/)?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>(?:refs/[^/]+/)?[^/]+))?/?(?P<files>.*)"
)
_PARQUET_EXPORT = "refs/convert/parquet"


class HubSettings(FileSettings):
    """The job keys of a hub dataset, beyond those of any files."""

    subset: str | None = None
    """The subset of a hub dataset to read, which the hub also calls a configuration. Default: the dataset's
    default."""


class Hub(Files):
    """A dataset on the Hugging Face hub: hf://OWNER/NAME[@REVISION][/FILES].

    The revision is resolved to a commit on every run, and only files that have changed are downloaded.
    """

    Settings = HubSettings
    schemes = ("hf",)

    def check(self, context: SourceContext) -> None:
        _parse_path(context.path)
        if self.settings.sha256:
            raise JobError(f"{context.path}: pin a hub dataset with @REVISION, not with `sha256`.")

    def files(self, context: SourceContext) -> list[File]:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        from headrace.plugins.sources.downloads import Request, fetch

        parts = _parse_path(context.path)
        repo, revision = parts["repo"], _parse_revision(parts)
        info = _fetch_dataset_info(repo, revision, self.settings.timeout)
        sha256_by_name = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or []}
        default_split = None if parts["files"] else "train"
        selection = self._select_files(context, parts, sorted(sha256_by_name), info)
        selection = self._narrow(context, selection, default_split)
        if not selection.names:
            raise JobError(f"{context.path} holds no data file that Headrace reads.")
        requests = [
            Request(
                hf_hub_url(repo, name, repo_type="dataset", revision=info.sha),
                sha256_by_name[name],
                build_hf_headers(),
                cache_key=f"hf://{repo}@{revision}/{name}",
            )
            for name in selection.names
        ]
        downloads = zip(selection.names, fetch(requests, context.store, self.settings), strict=True)
        roots = [File(f"hf://{repo}/{name}", file.path) for name, file in downloads]
        whole = self.settings.model_copy(update={"split": None})
        files = [file for root in roots for file in expand(root, context, whole)]
        if selection.is_split:
            return files
        names = [file.name.removeprefix(f"hf://{repo}/") for file in files]
        selected = set(self._select_by_name(context, names, default_split))
        return [file for file, name in zip(files, names, strict=True) if name in selected]

    def _narrow(self, context: SourceContext, selection: Selection, default_split: str | None) -> Selection:
        """Leave out what need not be downloaded. Beside data files, archives hold images or raw material."""
        names = [name for name in selection.names if not has_archive_suffix(name)]
        if selection.is_declared or not names:
            return selection
        context.notes["archives beside a dataset's data files, skipped"] += len(selection.names) - len(names)
        return Selection(
            names if selection.is_split else self._select_by_name(context, names, default_split), True
        )

    def _select_files(
        self, context: SourceContext, parts: re.Match[str], names: list[str], info: Any
    ) -> Selection:
        """Return those of a repository's files that the path names, or else those of the subset and split."""
        if parts["files"] in names:
            return Selection([parts["files"]], is_split=False)
        names = [name for name in names if is_data_file(name, self.settings) or has_archive_suffix(name)]
        if parts["files"]:
            return Selection(match_files(context.path, names, parts["files"]), is_split=False)
        subsets = (info.card_data.to_dict() if info.card_data else {}).get("configs") or []
        if _parse_revision(parts) == _PARQUET_EXPORT:
            subsets = describe_parquet_export(names)
        selection = select_files(context.path, names, subsets, self.settings.subset, self.settings.split)
        if _parse_revision(parts) == _PARQUET_EXPORT and any("/partial" in name for name in selection.names):
            context.notes["Parquet exports that the hub made of only the start of a dataset"] += 1
        return selection

    def _select_by_name(self, context: SourceContext, names: list[str], default: str | None) -> list[str]:
        """Return the files that are named for the split, where `datasets` knows none, as in a zip."""
        available = splits.find_splits(names)
        split = self.settings.split or default
        if not split:
            splits.note_mixed_splits(names, context.notes)
        if not split or (not available and (split == "train" or (len(names) == 1 and not default))):
            return names
        selected = splits.select_split(split, names)
        if not selected:
            raise splits.missing_split_error(context.path, split, available or ["train"])
        context.notes[f"files that are not named for the split {split}, skipped"] += len(names) - len(
            selected
        )
        return selected


def _parse_path(path: str) -> re.Match[str]:
    """Split an hf:// path into the groups `repo`, `revision` and `files`, or raise `JobError`."""
    match = _HUB_PATH.fullmatch(path)
    if not match:
        raise JobError(f"{path}: write a hub dataset as hf://OWNER/NAME[@REVISION][/FILES].")
    return match


def _parse_revision(parts: re.Match[str]) -> str | None:
    revision = parts["revision"] and unquote(parts["revision"])
    return _PARQUET_EXPORT if revision == "~parquet" else revision


def _fetch_dataset_info(repo: str, revision: str | None, timeout: float) -> Any:
    """Ask the hub for a dataset's commit, card and files. A name or token that it refuses is a `JobError`."""
    from huggingface_hub import HfApi

    try:
        return HfApi().dataset_info(repo, revision=revision, files_metadata=True, timeout=timeout)
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, ValueError):
            raise JobError(
                f"The hub offers you no dataset {repo}{f' at {revision}' if revision else ''}. "
                "Check the name, and for a private or gated dataset set HF_TOKEN."
            ) from None
        cause = str(error).partition("\n")[0]
        raise HeadraceError(f"Cannot list the dataset {repo}: {cause}") from error
