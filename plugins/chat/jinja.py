"""Compiles a chat template in a Jinja sandbox that behaves like the one in `transformers`."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from datetime import date, datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from headrace.errors import JobError

MAX_RENDER_SECONDS = 10
"""How long one rendering may take. A real one takes milliseconds."""
_MAX_RESULT_SIZE = 1 << 24
"""The most items or bits that `*` or `**` may produce. No time limit could interrupt one such operation."""
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_LOOP_ATTRIBUTES = frozenset({"index", "index0", "first", "last", "length"})
_PUNCTUATION = re.compile(r"[^\w\s]")
_encode_json = json.JSONEncoder(ensure_ascii=False).encode  # `json.dumps` would build one for each call


class _GenerationTag(Extension):
    """Accepts `{% generation %}` blocks and renders their content. Masking does not use the tags."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class InliningCodeGenerator(CodeGenerator):
    """Compiles `message.role` to a plain lookup where that succeeds, which spares a call into the sandbox."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        is_inlined = isinstance(node.node, nodes.Name) and node.attr not in _DICT_ATTRIBUTES
        if is_inlined:
            parts = ["(", f"[{node.attr!r}] if type(", f") is dict and {node.attr!r} in "]
            if node.attr in _SAFE_LOOP_ATTRIBUTES and node.node == nodes.Name("loop", "load"):
                parts = ["(", f".{node.attr} if type("]
            for before in parts:
                self.write(before)
                self.visit(node.node, frame)
            self.write(") is LoopContext" * (len(parts) == 2) + " else ")
        super().visit_Getattr(node, frame)
        self.write(")" * is_inlined)


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, with a time limit, and shortcuts for the commonest attribute lookups."""

    code_generator_class = InliningCodeGenerator
    intercepted_binops = frozenset({"*", "**"})
    deadline = 0.0

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _tojson

    @property
    def time_check(self) -> None:
        """Reading this raises once the deadline has passed. Every loop and macro of a template reads it."""
        if time.monotonic() > self.deadline:
            raise JobError(
                f"chat_template: it was stopped after {MAX_RENDER_SECONDS:g} seconds on one conversation. "
                "Look for a loop in it that does not end."
            )

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left))[: 1 + (operator == "*")]:
            is_power = operator == "**" and isinstance(value, int)
            size = value.bit_length() if is_power else len(value) if isinstance(value, Sized) else 0
            if isinstance(count, int) and size * count > _MAX_RESULT_SIZE:
                raise JobError(
                    f"chat_template: it was stopped at a `{operator}` whose result is far too large."
                )
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` by catching an AttributeError, which is much of a rendering's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _SAFE_LOOP_ATTRIBUTES:  # skips the slow safety check
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def compile_template(source: str, today: date, variables: Mapping[str, Any]) -> Callable[..., str]:
    """Return a function that renders the template with `variables` and its own keyword arguments.

    The template's `strftime_now` formats `today`.
    """
    stream = compile_stream(Sandbox(), source, today, variables)
    return lambda **call_variables: "".join(stream(call_variables))


def compile_stream(
    sandbox: Sandbox, source: str, today: date, variables: Mapping[str, Any]
) -> Callable[[dict[str, Any]], Iterator[Any]]:
    """Return a function that takes further variables, and yields the template's output in pieces.

    It bypasses `jinja2.Template.generate`, which would copy and list the globals on every call.
    """
    tree = sandbox.parse(source)
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(node, nodes.For | nodes.Macro)
        node.body.insert(0, nodes.ExprStmt(nodes.EnvironmentAttribute("time_check"), lineno=node.lineno))
    template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
    midnight = datetime(today.year, today.month, today.day)
    shared_variables = {
        **sandbox.globals,
        "raise_exception": _raise_exception,
        "strftime_now": midnight.strftime,
        **variables,
    }
    template.globals = {}

    def stream(call_variables: dict[str, Any]) -> Iterator[Any]:
        sandbox.deadline = time.monotonic() + MAX_RENDER_SECONDS
        return template.root_render_func(template.new_context(shared_variables | call_variables, shared=True))

    return stream


def find_markup(source: str) -> list[str]:
    """Return the strings that a template may look for in its data, such as `</think>`.

    These are the short string constants with punctuation that it compares, assigns or passes as arguments.
    """
    operands: list[nodes.Node] = []
    tree = Sandbox().parse(source)
    for node in tree.find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Assign)):
        if isinstance(node, nodes.Compare):
            operands += [node.expr, *(operand.expr for operand in node.ops)]
        elif isinstance(node, nodes.Assign):
            operands.append(node.node)
        elif isinstance(node, nodes.Call | nodes.Filter):
            operands += node.args
    strings = {
        node.value for node in operands if isinstance(node, nodes.Const) and isinstance(node.value, str)
    }
    return sorted(string for string in strings if 2 < len(string) < 40 and _PUNCTUATION.search(string))


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Encode JSON as `transformers` does. Jinja's own filter escapes HTML characters and sorts the keys."""
    if not (ensure_ascii or sort_keys) and indent is None and separators is None:
        return _encode_json(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
