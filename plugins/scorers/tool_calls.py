"""The `tool_calls` scorer."""

import json
import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from headrace.errors import JobError
from headrace.plugin import Reply, Scorer
from headrace.plugin.scorer import Answer, Rating, ScorerContext
from headrace.plugins.json_schema import Schema
from headrace.plugins.scorers.json_values import to_comparable

log = logging.getLogger(__name__)


class ToolCalls(Scorer):
    """1 if the same tools are called with equal arguments, in any order, and none where none is expected."""

    submetrics = ("names", "valid")

    def applies_to(self, record: dict[str, Any]) -> bool:
        reference = record.get("reference")
        return isinstance(reference, Reply) and bool(record["tools"] or reference.tool_calls)

    def check_ready(self, records: Sequence[dict[str, Any]], context: ScorerContext) -> None:
        faults = [_check_schemas(record["tools"]) for record in records if record["reference"].tool_calls]
        if faults := list(filter(None, faults)):
            log.warning("`tool_calls/valid` leaves out %d replies. For the first, %s", len(faults), faults[0])

    def score(self, record: dict[str, Any], reply: Reply) -> float:
        return not reply.error and _count_calls(reply) == _count_calls(record["reference"])

    def rate_answers(self, answers: Sequence[Answer], context: ScorerContext) -> list[Rating]:
        ratings = []
        for record, reply in answers:
            expected, given = (
                sorted(c.name for c in each.tool_calls) for each in (record["reference"], reply)
            )
            subscores, fault = {"names": float(given == expected and not reply.error)}, ""
            if expected and record["tools"] and not _check_schemas(record["tools"]):
                fault = _find_fault(reply, record["tools"])
                subscores["valid"] = float(not fault)
            ratings.append(Rating(float(self.score(record, reply)), subscores, fault))
        return ratings


def _count_calls(reply: Reply) -> Counter[Hashable]:
    return Counter((call.name, to_comparable(call.arguments)) for call in reply.tool_calls)


def _find_fault(reply: Reply, tools: list[dict[str, Any]]) -> str:
    """Return why a reply is not one or more calls that fit the tools' schemas, or the empty string."""
    schemas = _load_schemas(tools)
    for name, arguments in reply.tool_calls:
        if name not in schemas:
            return f"no tool is named {name}"
        if fault := schemas[name].find_fault(arguments):
            return f"{name}: {fault}"
    return reply.error or ("" if reply.tool_calls else "it calls no tool")


def _check_schemas(tools: list[dict[str, Any]]) -> str:
    """Return why the tools' parameters are no JSON Schemas, or the empty string."""
    try:
        _load_schemas(tools)
    except JobError as error:
        return str(error)
    return ""


def _load_schemas(tools: list[dict[str, Any]]) -> dict[str, Schema]:
    functions = [tool["function"] for tool in tools]
    return {f["name"]: _load_schema(f["name"], json.dumps(f.get("parameters") or {})) for f in functions}


@lru_cache(maxsize=1024)
def _load_schema(name: str, parameters: str) -> Schema:
    """Load a tool's schema. Unless it says otherwise, a function takes no arguments that it does not list."""
    schema = json.loads(parameters)
    if "properties" in schema and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"}):
        schema.setdefault("additionalProperties", False)
    return Schema(schema, f"`parameters` of the tool {name}")
