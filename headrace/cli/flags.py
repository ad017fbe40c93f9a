"""The arguments and flags that several commands share, and the converters from text to their values."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import UnionType
from typing import TYPE_CHECKING, Annotated, TextIO, TypeVar, get_args

from cyclopts import Parameter, Token

if TYPE_CHECKING:
    from headrace.workspace import Workspace

T = TypeVar("T")

VALUE_MARKER = "\0"
"""A prefix that hides a value's leading hyphen from cyclopts. No real argument can contain it."""


def convert_verbatim(hint: type | UnionType, tokens: Sequence[Token]) -> object:
    """Convert a value to `X` or `X | None` by calling `X`. Cyclopts' default reads "none" as None."""
    value_type = get_args(hint)[0] if isinstance(hint, UnionType) else hint
    return value_type(_text_of(tokens[-1]))


def as_converter(parse: Callable[[str], T]) -> Callable[[type, Sequence[Token]], T]:
    """Make a cyclopts converter from a function that parses text, and raises `ValueError` if it cannot."""
    return lambda _, tokens: parse(_text_of(tokens[-1]))


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"expected a whole number from 1 up, not '{text}'.")
    return int(text)


def parse_positive_float(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"expected a number above 0, not '{text}'.")
    return float(text)


def _convert_each(_: type, tokens: Sequence[Token]) -> tuple[str, ...]:
    return tuple(map(_text_of, tokens))


def _text_of(token: Token) -> str:
    return token.value.removeprefix(VALUE_MARKER)


POSITIVE = Parameter(converter=as_converter(parse_positive_int), metavar="N")
"""The annotation for a flag that takes a whole number from 1 up."""

REPEATED = Parameter(converter=_convert_each)
"""The annotation for a flag whose values all count, as a tuple of texts."""

JobFile = Annotated[str, Parameter(help="The job's YAML file.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]
StoreLocation = Annotated[
    str | None,
    Parameter(metavar="PATH_OR_URL", help="The store. Default: .headrace beside the job file."),
]
Workers = Annotated[
    int | None, POSITIVE, Parameter(help="The number of processes for preparation. Default: one a core.")
]
NoPromote = Annotated[bool, Parameter(help="Train and score the model, but leave the current one in place.")]
Stdout = Annotated[TextIO, Parameter(parse=False)]
"""The real standard output, which `main` passes in. While a command runs, `sys.stdout` is standard error."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class JobFlags:
    """The flags that every command with a JOB accepts, whether or not it has a use for each."""

    as_json: AsJson = False
    store: StoreLocation = None
    overrides: Annotated[
        tuple[str, ...],
        Parameter(
            name="--set",
            converter=_convert_each,
            metavar="KEY.PATH=VALUE",
            help="Override a key of the job. Can be repeated.",
        ),
    ] = ()
    workers: Workers = None
    direct: Annotated[bool, Parameter(help="Run the steps without a Prefect server.")] = False

    def open_workspace(
        self, job: str, *, protect_from_gc: bool = True
    ) -> AbstractContextManager["Workspace"]:
        """Call `headrace.workspace.open_workspace` with these flags."""
        from headrace.workspace import open_workspace

        return open_workspace(job, self.store, self.overrides, self.workers, protect_from_gc=protect_from_gc)


NO_FLAGS = JobFlags()
