"""The source for datasets on the Hugging Face hub. It reads their files as they are, without `datasets`."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from typing import Any

from headrace.errors import HeadraceError, JobError
from headrace.plugin import SourceContext
from headrace.plugins.sources import splits
from headrace.plugins.sources.discovery import expand, is_data_file
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from headrace.settings.base import suggest

_HUB_PATH = re.compile(r"hf://(?:datasets/)?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/?(?P<files>.*)")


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
        repo = parts["repo"]
        info = _fetch_dataset_info(repo, parts["revision"], self.settings.timeout)
        sha256_by_name = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or []}
        card = info.card_data.to_dict() if info.card_data else {}
        names = self._select_files(
            context.path, sorted(sha256_by_name), parts["files"], card.get("configs") or []
        )
        if not names:
            raise JobError(f"{context.path} holds no data file that Headrace reads.")
        requests = [
            Request(
                hf_hub_url(repo, name, repo_type="dataset", revision=info.sha),
                sha256_by_name[name],
                build_hf_headers(),
                cache_key=f"hf://{repo}@{parts['revision']}/{name}",
            )
            for name in names
        ]
        downloads = zip(names, fetch(requests, context.store, self.settings), strict=True)
        files = [File(f"hf://{repo}/{name}", file.path) for name, file in downloads]
        return [file for root in files for file in expand(root, context, self.settings)]

    def _select_files(
        self, path: str, names: list[str], pattern: str, subsets: list[dict[str, Any]]
    ) -> list[str]:
        """Return those of a repository's file names that belong to the requested subset and split.

        `pattern` is the FILES part of the path. If it is empty, `subsets`, which are the `configs` of the
        dataset card, say where the data is. Where the card declares no splits, the file names decide.
        """
        split = self.settings.split
        if pattern:
            names = [
                name for name in names if name == pattern or _matches_any(name, [pattern, f"{pattern}/*"])
            ]
            if len(names) == 1:
                return names
        elif subsets or self.settings.subset:
            subset = self._select_subset(path, subsets)
            data_files = subset.get("data_files") or "*"
            prefix = f"{subset['data_dir'].strip('/')}/" if subset.get("data_dir") else ""
            if isinstance(data_files, list) and isinstance(data_files[0], Mapping):
                by_split = {entry["split"]: entry["path"] for entry in data_files}
                split = split or (next(iter(by_split)) if len(by_split) == 1 else "train")
                if split not in by_split:
                    raise splits.missing_split_error(path, split, list(by_split))
                return [name for name in names if _matches_any(name, by_split[split], prefix)]
            names = [name for name in names if _matches_any(name, data_files, prefix)]
        names = [name for name in names if is_data_file(name, self.settings) and not name.startswith(".")]
        if not split and (pattern or not splits.find_splits(names)):
            return names
        split_names = splits.select_split(split or "train", names)
        if not split_names and (split != "train" or splits.find_splits(names)):
            raise splits.missing_split_error(path, split or "train", splits.find_splits(names))
        return split_names or names

    def _select_subset(self, path: str, subsets: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the card's entry for the requested subset, or else for the only or the default one."""
        by_name = {str(subset.get("config_name", "default")): subset for subset in subsets}
        defaults = [name for name, subset in by_name.items() if subset.get("default") or name == "default"]
        name = self.settings.subset or next(iter(by_name if len(by_name) == 1 else defaults), None)
        if name is None:
            raise JobError(f"{path} has several subsets. Give the source a `subset`: {', '.join(by_name)}.")
        if name not in by_name:
            raise JobError(f"{path} has no subset '{name}'. {suggest(name, by_name)}")
        return by_name[name]


def _parse_path(path: str) -> re.Match[str]:
    """Split an hf:// path into the groups `repo`, `revision` and `files`, or raise `JobError`."""
    match = _HUB_PATH.fullmatch(path)
    if not match:
        raise JobError(f"{path}: write a hub dataset as hf://OWNER/NAME[@REVISION][/FILES].")
    return match


def _matches_any(name: str, patterns: str | Sequence[str], prefix: str = "") -> bool:
    """Return whether a file name matches one of the globs, which are relative to the folder `prefix`."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatch(name, prefix + pattern.removeprefix("./").replace("**/", "*")) for pattern in patterns)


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
        raise HeadraceError(f"Cannot list the dataset {repo}: {str(error).splitlines()[0]}") from error
