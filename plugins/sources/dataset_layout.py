"""Lets the `datasets` library say which files of a dataset belong to a subset and a split.

Importing it takes seconds, so only the functions here do, and only the `download` task calls them.
"""

import glob
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from headrace.errors import JobError
from headrace.plugins.sources import splits
from headrace.settings.base import suggest

Subsets = Sequence[Mapping[str, Any]]
"""The `configs` of a dataset card."""


class Selection(NamedTuple):
    names: list[str]
    is_split: bool
    """Whether these files are those of the split. If not, their names have yet to decide."""
    is_declared: bool = False
    """Whether the card names them."""


def select_files(
    label: str, names: Iterable[str], subsets: Subsets, subset: str | None, split: str | None
) -> Selection:
    """Return those of a dataset's files that `datasets` would load. `label` names the dataset in errors."""
    from datasets.data_files import get_data_patterns, sanitize_patterns

    with _mirror(label, names) as root:
        config = _select_subset(label, subsets, subset)
        base = root / str(config.get("data_dir") or "").strip("/")
        declared = config.get("data_files")
        try:
            patterns = sanitize_patterns(declared) if declared else get_data_patterns(str(base))
        except FileNotFoundError:
            return Selection([], False)
        by_split = {str(name): globs for name, globs in patterns.items()}
        has_named_splits = _names_splits(declared)
        if not has_named_splits and (list(by_split) == ["train"] or (split or "train") not in by_split):
            globs = [each for globs in by_split.values() for each in globs]
            return Selection(_resolve(root, base, globs), False)
        split = split or (next(iter(by_split)) if len(by_split) == 1 else "train")
        found = [split] if split in by_split else splits.select_split(split, list(by_split))
        if len(found) != 1:
            raise splits.missing_split_error(label, split, list(by_split))
        return Selection(_resolve(root, base, by_split[found[0]]), True, has_named_splits)


def _names_splits(data_files: Any) -> bool:
    return isinstance(data_files, list) and any(isinstance(entry, Mapping) for entry in data_files)


def match_files(label: str, names: Sequence[str], pattern: str) -> list[str]:
    """Return the files that a name, a folder or a glob stands for."""
    if pattern in names:
        return [pattern]
    with _mirror(label, names) as root:
        return _resolve(root, root, [pattern, f"{pattern.rstrip('/')}/**"])


def describe_parquet_export(names: Iterable[str]) -> Subsets:
    """Return the `configs` of the hub's Parquet export. It has no card, only `SUBSET/SPLIT/N.parquet`."""
    files: dict[str, dict[str, list[str]]] = {}
    for path in map(PurePosixPath, names):
        if len(path.parts) == 3 and path.suffix == ".parquet":
            subset, folder, _ = path.parts
            split = re.sub(r"^partial-|-part\d+$", "", folder)
            files.setdefault(subset, {}).setdefault(split, []).append(glob.escape(str(path)))
    return [
        {
            "config_name": subset,
            "data_files": [{"split": split, "path": paths} for split, paths in by_split.items()],
        }
        for subset, by_split in files.items()
    ]


@contextmanager
def _mirror(label: str, names: Iterable[str]) -> Iterator[Path]:
    """Yield a folder of empty files with these names, so that `datasets` needs no request of its own."""
    with TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        for name in names:
            if name.startswith("/") or ".." in name.split("/"):
                raise JobError(f"{label} is refused: its file '{name}' points outside it.")
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        try:
            yield root
        except (ValueError, TypeError) as error:
            raise JobError(
                f"{label}: its card or its pattern cannot be used: {' '.join(str(error).split())}"
            ) from None


def _select_subset(label: str, subsets: Subsets, name: str | None) -> Mapping[str, Any]:
    """Return the card's entry for the requested subset, or else for the default one."""
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData

    keys = ("data_files", "data_dir", "default")
    entries = [
        {
            "config_name": str(each.get("config_name", "default")),
            **{key: each[key] for key in keys if key in each},
        }
        for each in subsets
    ]
    configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=entries)) or MetadataConfigs(
        default={}
    )
    name = name or configs.get_default_config_name()
    if name is None:
        raise JobError(f"{label} has several subsets. Give the source a `subset`: {', '.join(configs)}.")
    if name not in configs:
        raise JobError(f"{label} has no subset '{name}'. {suggest(name, configs)}")
    return dict(configs[name])


def _resolve(root: Path, base: Path, patterns: Iterable[str]) -> list[str]:
    from datasets.data_files import resolve_pattern

    paths: set[str] = set()
    for pattern in patterns:
        if "://" in pattern or "::" in pattern or not (base / pattern).resolve().is_relative_to(root):
            raise ValueError(f"'{pattern}' points outside the dataset.")
        with suppress(FileNotFoundError):
            paths.update(resolve_pattern(pattern, str(base)))
    return sorted(Path(path).resolve().relative_to(root).as_posix() for path in paths)
