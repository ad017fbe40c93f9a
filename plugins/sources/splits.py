"""Picks the files of one split of a dataset."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from headrace.errors import JobError
from headrace.settings.base import suggest

_SYNONYMS = [{"train", "training"}, {"validation", "valid", "val", "dev"}, {"test", "testing"}]


def named_for(split: str, names: Sequence[str]) -> list[str]:
    """The names that have the split as a word, as `data/train-00000.parquet` has `train`.

    The innermost part of a path that names any split decides, so `training-data/test.csv` is no train file.
    """
    words = next((group for group in _SYNONYMS if split in group), {split})
    wanted, any_split = _as_word(words), _as_word(words.union(*_SYNONYMS))
    deciding = (next(filter(any_split.search, reversed(name.split("/"))), "") for name in names)
    return [name for name, part in zip(names, deciding, strict=True) if wanted.search(part)]


def _as_word(words: set[str]) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, sorted(words)))})(?![a-z])", re.IGNORECASE)


def present(names: Sequence[str]) -> list[str]:
    return [split for split in ("train", "validation", "test") if named_for(split, names)]


def missing(where: str, split: str, known: Sequence[str]) -> JobError:
    return JobError(f"{where} has no split '{split}'. {suggest(split, known)}")


def saved_dataset(folder: Path, split: str | None) -> list[Path] | None:
    """The files of a folder that `datasets` wrote with `save_to_disk`, or None for any other folder."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            split = split or (splits[0] if len(splits) == 1 else "train")
            if split not in splits:
                raise missing(str(folder), split, splits)
            folder = folder / split
        elif not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
            return None
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / entry["filename"] for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise JobError(f"{folder} is not a whole saved dataset: {error!r}.") from None
