"""Selection of the files that belong to one split of a dataset, such as `train` or `test`."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from headrace.errors import JobError
from headrace.plugin import Notes
from headrace.settings.base import suggest

_SYNONYMS = [
    {"train", "training"},
    {"validation", "valid", "val", "dev"},
    {"test", "testing"},
    {"eval", "evaluation"},
]


def select_split(split: str, names: Sequence[str]) -> list[str]:
    """Return the paths that have the split or a synonym as a word, as `data/train-00000.parquet` has `train`.

    The innermost part of a path that names any split decides, so `training-data/test.csv` is no train file.
    """
    words = next((group for group in _SYNONYMS if split in group), {split})
    this_split = _compile_words(words)
    any_split = _compile_words(words.union(*_SYNONYMS))
    deciding_parts = (next(filter(any_split.search, reversed(name.split("/"))), "") for name in names)
    return [name for name, part in zip(names, deciding_parts, strict=True) if this_split.search(part)]


def _compile_words(words: set[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of the words, in any case, where no other letter touches it."""
    return re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, sorted(words)))})(?![a-z])", re.IGNORECASE)


def find_splits(names: Sequence[str]) -> list[str]:
    """Return which of `train`, `validation`, `test` and `eval` have a file among these paths."""
    return [split for split in ("train", "validation", "test", "eval") if select_split(split, names)]


def find_shared_folder(names: Sequence[str]) -> str:
    """Return the innermost folder that holds all of these files, or the empty string."""
    return os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071  (they may be URLs)


def note_mixed_splits(names: Sequence[str], notes: Notes) -> None:
    """Make a note if files are read together that are named for different splits."""
    if len(found := find_splits(names)) > 1:
        notes[f"folders whose {' and '.join(found)} files were all read; `split` picks one"] += 1


def missing_split_error(source_name: str, split: str, available: Sequence[str]) -> JobError:
    """Return the error for a split that a source lacks, with a suggestion from those that it has."""
    return JobError(f"{source_name} has no split '{split}'. {suggest(split, available)}")


def list_saved_dataset(folder: Path, split: str | None) -> list[Path] | None:
    """Return a split's files in a folder that `datasets` wrote with `save_to_disk`, or None for any other."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            split = split or (splits[0] if len(splits) == 1 else "train")
            if split not in splits:
                raise missing_split_error(str(folder), split, splits)
            folder = folder / split
        elif not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
            return None
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise JobError(f"{folder} is not a complete saved dataset: {error!r}.") from None
