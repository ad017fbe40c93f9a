"""Compiles a chat template in a sandbox that behaves as the one of `transformers` does."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import date, datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_NUMBERS = frozenset({"index", "index0", "first", "last", "length"})
_MARKUP = re.compile(r"[^\w\s]")


class _GenerationTag(Extension):
    """Lets templates that mark replies compile. The marks are not needed."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` by catching an AttributeError, which is much of a rendering's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_NUMBERS:  # the sandbox is slow to find them safe
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def compile_template(source: str, today: date, variables: Mapping[str, Any]) -> Callable[..., str]:
    """The function that renders it. `Template.render` would copy and list the globals each time."""
    sandbox = _sandbox()
    template = sandbox.from_string(source)
    moment = datetime(today.year, today.month, today.day)
    known = {**sandbox.globals, "raise_exception": _refuse, "strftime_now": moment.strftime, **variables}
    template.globals = {}
    return lambda **own: "".join(template.root_render_func(template.new_context(known | own, shared=True)))


def sought_strings(source: str) -> list[str]:
    """The markup that a template looks for in its data, such as `</think>`."""
    operands: list[nodes.Node] = []
    for node in _sandbox().parse(source).find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Assign)):
        if isinstance(node, nodes.Compare):
            operands += [node.expr, *(operand.expr for operand in node.ops)]
        elif isinstance(node, nodes.Assign):
            operands.append(node.node)
        elif isinstance(node, nodes.Call | nodes.Filter):
            operands += node.args
    strings = {
        node.value for node in operands if isinstance(node, nodes.Const) and isinstance(node.value, str)
    }
    return sorted(string for string in strings if 2 < len(string) < 40 and _MARKUP.search(string))


def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _tojson
    return sandbox


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
