"""Decodes what a table's cell holds as text: a number, or a list or object as JSON or pandas writes it."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

import msgspec

_TOKEN = re.compile(r"""(\s*)(b?'(?:[^'\\]|\\.)*+'|b?"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S)""")
_OPENERS = frozenset("[{(,:=")
_CLOSERS = frozenset("]}),:=")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s*")


def to_float(value: Any) -> float:
    """Convert as `float` does, and also read a decimal comma, unless it might separate thousands."""
    return float(
        value.replace(",", ".") if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value) else value
    )


def decode_cell(value: Any) -> Any:
    """Return the list or dictionary that a text spells. Any other text or value is returned as it is."""
    if isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}"):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(text)
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):  # about escapes, in a text that is no literal
                tree = ast.parse(_insert_commas(text), mode="eval")
            return _evaluate(tree.body)
    return value


def _insert_commas(text: str) -> str:
    """Separate the items of a NumPy array. Python would read `['a' 'b']` as `['ab']`."""
    tokens = [","]
    for space, token in _TOKEN.findall(text):
        if space and tokens[-1] not in _OPENERS and token not in _CLOSERS:
            tokens.append(",")
        tokens.append(token)
    return " ".join(tokens[1:])


def _evaluate(node: ast.expr | None) -> Any:
    """Return a literal's value, as JSON would hold it. Nothing is executed. Raise `ValueError` for code."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            return list(map(_evaluate, items))
        case ast.Dict(keys, values):
            return {str(_evaluate(key)): _evaluate(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array") | ast.Attribute(ast.Name("np")), [content]):  # as in `np.int64(3)`
            return _evaluate(content)
        case ast.Name("nan"):
            return None
        case ast.Constant(str(text)):
            text.encode()  # raises for half a surrogate pair
            return text
        case ast.Constant(int() | float() | None as constant):
            return constant
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise ValueError("not a literal")
