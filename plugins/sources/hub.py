"""The source for datasets on the Hugging Face hub. It reads their files as they are, without `datasets`."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from typing import Any

from headrace.errors import HeadraceError, JobError
from headrace.plugin import SourceContext
from headrace.plugins.sources import splits
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.finding import expand, is_data
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File
from headrace.settings.base import suggest

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/?(?P<files>.*)")


class HubSettings(FileSettings):
    subset: str | None = None
    """A hub dataset's configuration. Default: the dataset's default."""


class Hub(Files):
    """A dataset on the Hugging Face hub: hf://OWNER/NAME[@REVISION][/FILES]."""

    Settings = HubSettings
    schemes = ("hf",)

    def check(self, context: SourceContext) -> None:
        _address(context.path)
        if self.settings.sha256:
            raise JobError(f"{context.path}: pin a hub dataset with @REVISION, not with `sha256`.")

    def files(self, context: SourceContext) -> list[File]:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils._headers import build_hf_headers

        from headrace.plugins.sources.downloads import Request, fetch

        address = _address(context.path)
        repo = address["repo"]
        info = _info(repo, address["revision"], self.settings.timeout)
        hashes = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or []}
        card = info.card_data.to_dict() if info.card_data else {}
        names = self._choose(context.path, sorted(hashes), address["files"], card.get("configs") or [])
        if not names:
            raise JobError(f"{context.path} holds no data file that Headrace reads.")
        requests = [
            Request(
                hf_hub_url(repo, name, repo_type="dataset", revision=info.sha),
                hashes[name],
                build_hf_headers(),
                key=f"hf://{repo}@{address['revision']}/{name}",
            )
            for name in names
        ]
        fetched = zip(names, fetch(requests, context.store, self.settings), strict=True)
        roots = [File(f"hf://{repo}/{name}", file.path) for name, file in fetched]
        return [file for root in roots for file in expand(root, context, self.settings)]

    def _choose(self, path: str, names: list[str], wanted: str, subsets: list[dict[str, Any]]) -> list[str]:
        split = self.settings.split
        if wanted:
            names = [name for name in names if name == wanted or _matches(name, [wanted, f"{wanted}/*"])]
            if len(names) == 1:
                return names
        elif subsets or self.settings.subset:
            subset = self._subset(path, subsets)
            declared = subset.get("data_files") or "*"
            prefix = f"{subset['data_dir'].strip('/')}/" if subset.get("data_dir") else ""
            if isinstance(declared, list) and isinstance(declared[0], Mapping):
                by_split = {entry["split"]: entry["path"] for entry in declared}
                split = split or (next(iter(by_split)) if len(by_split) == 1 else "train")
                if split not in by_split:
                    raise splits.missing(path, split, list(by_split))
                return [name for name in names if _matches(name, by_split[split], prefix)]
            names = [name for name in names if _matches(name, declared, prefix)]
        names = [name for name in names if is_data(name, self.settings) and not name.startswith(".")]
        if not split and (wanted or not splits.present(names)):
            return names
        chosen = splits.named_for(split or "train", names)
        if not chosen and (split != "train" or splits.present(names)):
            raise splits.missing(path, split or "train", splits.present(names))
        return chosen or names

    def _subset(self, path: str, subsets: list[dict[str, Any]]) -> dict[str, Any]:
        by_name = {str(subset.get("config_name", "default")): subset for subset in subsets}
        defaults = [name for name, subset in by_name.items() if subset.get("default") or name == "default"]
        name = self.settings.subset or next(iter(by_name if len(by_name) == 1 else defaults), None)
        if name is None:
            raise JobError(f"{path} has several subsets. Give the source a `subset`: {', '.join(by_name)}.")
        if name not in by_name:
            raise JobError(f"{path} has no subset '{name}'. {suggest(name, by_name)}")
        return by_name[name]


def _address(path: str) -> re.Match[str]:
    found = _ADDRESS.fullmatch(path)
    if not found:
        raise JobError(f"{path}: write a hub dataset as hf://OWNER/NAME[@REVISION][/FILES].")
    return found


def _matches(name: str, patterns: str | Sequence[str], prefix: str = "") -> bool:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatch(name, prefix + each.removeprefix("./").replace("**/", "*")) for each in patterns)


def _info(repo: str, revision: str | None, timeout: float) -> Any:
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
