"""Expands the `--set` arguments of `headrace sweep` into the overrides of each variant."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import yaml

from headrace.errors import JobError

MAX_VARIANTS = 100


class Variant(NamedTuple):
    """One combination of values."""

    overrides: list[str]
    """All of its `--set` arguments."""
    varied: list[str]
    """Those in which it differs from other variants."""


def expand_variants(overrides: Sequence[str]) -> list[Variant]:
    """Return every combination of the values that the arguments list, or raise `JobError`."""
    choices = list(map(split_values, overrides))
    keys = [override.partition("=")[0] for override in overrides]
    if repeated := next((key for key in keys if keys.count(key) > 1), None):
        raise JobError(f"--set {repeated} is given twice. List its values in one, with commas between them.")
    count = math.prod(map(len, choices))
    if count == 1:
        raise JobError("A sweep needs several values for a key, as in --set train.lr=1e-5,1e-4.")
    if count > MAX_VARIANTS:
        raise JobError(f"These values give {count:,} variants, and a sweep runs at most {MAX_VARIANTS}.")
    return [
        Variant(list(chosen), [each for each, values in zip(chosen, choices, strict=True) if len(values) > 1])
        for chosen in product(*choices)
    ]


def split_values(override: str) -> list[str]:
    """Turn `key=a,b` into `key=a` and `key=b`. A comma inside quotes or brackets separates nothing."""
    key, _, text = override.partition("=")
    listed = f"[{text}]"
    with suppress(yaml.YAMLError, RecursionError):
        root = yaml.compose(listed, yaml.SafeLoader)
        if isinstance(root, yaml.SequenceNode) and root.value:
            values = (listed[node.start_mark.index : node.end_mark.index] for node in root.value)
            return [f"{key}={value}" for value in dict.fromkeys(values)]
    return [override]
