"""Unread keys: those of a raw record that reading it did not use.

Each is counted as a note, whose text is `NOTE_PREFIX` and the key's path, such as `messages[].rating`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

from headrace.strings.keys import to_snake_case

NOTE_PREFIX = "unread key: "
"""It is stored in cache entries and manifests, so it must not change."""
MAX_PATHS = 200


def collect_paths(value: object, path: str, used: Container[str], paths: set[str]) -> None:
    """Add the paths of the innermost keys in the value at `path` to `paths`, except the `used` ones."""
    if path in used:
        return
    if type(value) is str or not value:
        paths.add(path)
    elif isinstance(value, dict):
        for key, item in value.items():
            collect_paths(item, f"{path}.{key}", used, paths)
    elif isinstance(value, list) and isinstance(value[0], dict):
        for item in value:
            collect_paths(item, f"{path}[]", used, paths)
    elif f"{path}[]" not in used:
        paths.add(path)


def split_notes(notes: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the other notes, and the counts of the unread keys in the order of their paths."""
    unread = sorted(note for note in notes if note.startswith(NOTE_PREFIX))
    others = {note: count for note, count in notes.items() if not note.startswith(NOTE_PREFIX)}
    return others, {note.removeprefix(NOTE_PREFIX): notes[note] for note in unread}


def limit_unread(notes: Mapping[str, int], ignored: Iterable[str] = ()) -> dict[str, int]:
    """Return the notes without the `ignored` keys, and with at most `MAX_PATHS` unread ones.

    An object that is keyed by ids has new paths in every record. Its keys are then counted together, as `*`.
    """
    others, unread = split_notes(notes)
    patterns = [re.escape(_normalize(path)).replace(r"\*", ".*") + r"(\..*)?" for path in ignored]
    if patterns:
        pattern = re.compile("|".join(patterns), re.DOTALL)
        unread = {path: count for path, count in unread.items() if not pattern.fullmatch(_normalize(path))}
    while len(unread) > MAX_PATHS:
        unread = _fold_widest(unread)
    return others | {NOTE_PREFIX + path: count for path, count in unread.items()}


def _normalize(path: str) -> str:
    """Return a path without its list indices, and with its keys in snake case."""
    return to_snake_case(re.sub(r"\[\d*\]|\.-?\d+(?=\.|$)", "", path))


def _fold_widest(counts: dict[str, int]) -> dict[str, int]:
    """Merge the paths that lead into the object with the most distinct keys."""
    keys_by_parent: dict[str, set[str]] = defaultdict(set)
    for path in counts:
        parent = ""
        for key in re.findall(r"[^.]*\.|[^.]+", path):  # each with the dot after it, if it has one
            keys_by_parent[parent].add(key)
            parent += key
    widest = max(keys_by_parent, key=lambda parent: len(keys_by_parent[parent]))
    folded = Counter[str]()
    for path, count in counts.items():
        folded[f"{widest}*" if path.startswith(widest) else path] += count
    return dict(folded)
