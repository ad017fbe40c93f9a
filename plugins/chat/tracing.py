"""Runs a chat template on stand-ins for the messages' texts, to learn what it writes around any texts.

A stand-in is no `str`, so a template cannot look into it unnoticed. It allows the few operations whose result
is known for every plain text, and any other ends the trace. A *plain* text is not blank, and has none of the
template's markup.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.compiler import Frame
from jinja2.filters import do_trim

from headrace.plugins.chat.jinja import InliningCodeGenerator, Sandbox

Pieces = tuple[str | int, ...]
"""Literal texts, and the numbers of the messages whose texts go between them."""


class UntraceableError(BaseException):
    """The template's output depends on a text in another way. Jinja's tests swallow a plain `Exception`."""


@dataclass
class Trace:
    """What one run of a template has assumed of the texts."""

    markup: Collection[str]
    needs_stripped_texts: bool = False

    def stand_in(self, number: int) -> "StandIn":
        return StandIn(self, (number,))


def _refuse(*_: object) -> NoReturn:
    raise UntraceableError


class StandIn:
    """A text that holds at least one message's text."""

    def __init__(self, trace: Trace, pieces: Pieces) -> None:
        self._trace, self._pieces = trace, pieces

    __str__ = __repr__ = __format__ = __eq__ = __ne__ = __hash__ = _refuse
    __len__ = __iter__ = __getitem__ = __getattr__ = __int__ = __float__ = __mul__ = __rmul__ = _refuse

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: object) -> "StandIn":
        return StandIn(self._trace, self._pieces + list_pieces(other))

    def __radd__(self, other: object) -> "StandIn":
        return StandIn(self._trace, list_pieces(other) + self._pieces)

    def __contains__(self, text: object) -> bool:
        return False if len(self._pieces) == 1 and text in self._trace.markup else _refuse()

    def strip(self, characters: str | None = None) -> "StandIn":
        if len(self._pieces) > 1 or (characters or "").strip():
            _refuse()
        self._trace.needs_stripped_texts = True
        return self

    startswith = endswith = __contains__
    lstrip = rstrip = strip


def list_pieces(value: object) -> Pieces:
    return value._pieces if isinstance(value, StandIn) else (value,) if type(value) is str else _refuse()


class _CodeGenerator(InliningCodeGenerator):
    """Yields a stand-in as it is, unless the output goes to a buffer that the template could look into."""

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        if frame.buffer is not None or frame.eval_ctx.autoescape or frame.eval_ctx.volatile:
            super().visit_Output(node, frame)
            return
        for child in node.nodes:
            self.writeline("yield environment.show(", child)
            self.visit(child, frame)
            self.write(")")


class TracingSandbox(Sandbox):
    """A sandbox whose templates take stand-ins, and yield them among their output."""

    code_generator_class = _CodeGenerator

    def __init__(self) -> None:
        super().__init__()
        tests: dict[str, Callable[..., Any]] = self.tests  # type: ignore[assignment]
        tests["string"] = lambda value: isinstance(value, str | StandIn)
        self.filters["trim"] = lambda value, chars=None: (
            value.strip(chars) if isinstance(value, StandIn) else do_trim(value, chars)
        )

    def show(self, value: object) -> str | StandIn:
        return value if isinstance(value, StandIn) else str(value)
