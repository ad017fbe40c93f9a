"""The base class of all settings, and validation that says which key is wrong and why."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from headrace.errors import JobError

Key = tuple[str | int, ...]
"""The path to a value in a job file, such as `("sources", 0, "path")`."""

# Other trainers' names for our keys, for the hint in an error message.
_OTHER_TRAINERS_KEYS = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    **dict.fromkeys(("max_length", "max_seq_length", "cutoff_len"), "seq_len"),
    **dict.fromkeys(("batch_size", "per_device_train_batch_size"), "rows_per_step"),
    **dict.fromkeys(("data", "dataset", "datasets"), "sources"),
    **dict.fromkeys(("bf16", "fp16", "dtype", "mixed_precision"), "precision"),
    **dict.fromkeys(("load_in_4bit", "qlora"), "quantize"),
    "r": "rank",
    "target_modules": "modules",
}


class SettingError(JobError):
    """An error in the value of one key. `load_job` adds the file and line."""

    def __init__(self, key: Key, cause: str) -> None:
        super().__init__(key, cause)
        self.key = key
        self.cause = cause

    def __str__(self) -> str:
        dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.key)
        return f"{dotted.lstrip('.')}: {self.cause}" if dotted else self.cause


class _UnknownKeyError(ValueError):
    def __init__(self, key: object, known: Iterable[str]) -> None:
        super().__init__(f"unknown key. {suggest(str(key), known)}")
        self.key = str(key)


class Settings(BaseModel):
    """The base class of a plugin's job keys: a frozen Pydantic model that refuses unknown keys.

        class Settings(Settings):
            probability: float = 0.1

    Values must survive a round trip through JSON, since they are sent to workers and hashed into cache keys.
    A docstring after a field describes that key in `headrace schema`. An unknown key is refused with the
    nearest known one as a hint.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    passing: ClassVar[tuple[str, ...]] = ()
    """The keys that do not affect a run's result, such as timeouts. Changing one does not start a new run."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise _UnknownKeyError(key, cls.model_fields)
        return values


S = TypeVar("S", bound=Settings)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known name nearest to `name`, or else lists all of them."""
    known = sorted(set(known))
    nearest = difflib.get_close_matches(_OTHER_TRAINERS_KEYS.get(name, name).lower(), known, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Known: {', '.join(known)}." if known else "There is none to give here."


def check_keys(values: Mapping[str, Any], models: Iterable[type[Settings]], at: Key) -> None:
    """Raise `SettingError` for a key that none of `models` has. Several models may share one mapping."""
    known = {name for model in models for name in model.model_fields}
    for key in values:
        if key not in known:
            raise SettingError((*at, str(key)), str(_UnknownKeyError(key, known)))


def parse_settings(model: type[S], values: Mapping[str, Any], at: Key) -> S:
    """Validate those of `values` that belong to `model`, or raise `SettingError` for the first bad one."""
    try:
        return model.model_validate({key: values[key] for key in model.model_fields if key in values})
    except ValidationError as error:
        first = error.errors()[0]
        key = (*at, *first["loc"])
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, _UnknownKeyError):
            raise SettingError((*key, cause.key), str(cause)) from None
        if first["type"] == "missing":
            raise SettingError(key, "this key is required.") from None
        if first["type"] == "model_type":
            raise SettingError(
                key, f"expected a mapping ({{}} takes the defaults), not {first['input']!r}."
            ) from None
        message = first["msg"][0].lower() + first["msg"][1:]
        raise SettingError(key, str(cause) if cause else f"{message}, not {first['input']!r}.") from None
