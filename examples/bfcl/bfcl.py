"""Reads the Berkeley Function Calling Leaderboard (Patil et al.) as chats, and scores by its answer lists."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.request import urlopen

from headrace.plugin import Converter, Reply, Scorer, Settings

REFUSAL = "None of these tools can do that."
OPTIONAL = ""
"""In the list of an argument's accepted values, this means that it may be left out."""
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Requests(Converter):
    """Makes a chat of each request. Its reply gives each argument the first value that BFCL accepts."""

    class Settings(Settings):
        answers: str | None = None
        """The URL of the matching file in `possible_answer`. Without one, the right reply calls nothing."""

    def convert(self, raw: dict[str, Any]) -> Iterator[dict[str, Any]]:
        accepted = read_answers(self.settings.answers)[raw["id"]] if self.settings.answers else []
        calls = [
            {"type": "function", "function": {"name": name, "arguments": choose_first(arguments)}}
            for call in accepted
            for name, arguments in call.items()
        ]
        reply = {"role": "assistant", "content": "" if calls else REFUSAL, "tool_calls": calls}
        tools = [tool | {"parameters": to_json_schema(tool["parameters"])} for tool in raw["function"]]
        yield {"messages": [*raw["question"][0], reply], "tools": tools, "accepted": accepted}


class Accepted(Scorer):
    """Like `tool_calls`, but an argument may have any of the values that BFCL lists for it."""

    def score(self, record: dict[str, Any], reply: Reply) -> float:
        calls = [{call.name: call.arguments} for call in reply.tool_calls]
        expected = [{name: [arguments]} for call in record["accepted"] for name, arguments in call.items()]
        return not reply.error and fits(calls, expected)


@cache
def read_answers(url: str) -> dict[str, Any]:
    with urlopen(url, timeout=60) as lines:
        return {answer["id"]: answer["ground_truth"] for answer in map(json.loads, lines)}


def to_json_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """BFCL names its types as Python does."""
    schema = schema | {"type": JSON_TYPES.get(schema["type"], schema["type"])}
    if "properties" in schema:
        schema["properties"] = {name: to_json_schema(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = to_json_schema(schema["items"])
    return {key: value for key, value in schema.items() if (key, value) != ("type", "any")}


def choose_first(accepted: Any) -> Any:
    """In an answer, each key of an object has a list of the accepted values, at any depth."""
    if isinstance(accepted, dict):
        return {key: choose_first(values[0]) for key, values in accepted.items() if values[0] != OPTIONAL}
    return list(map(choose_first, accepted)) if isinstance(accepted, list) else accepted


def fits(value: Any, accepted: Any) -> bool:
    if isinstance(accepted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= accepted.keys()
            and all(any(fits(value.get(key, OPTIONAL), each) for each in accepted[key]) for key in accepted)
        )
    if isinstance(accepted, list):
        return isinstance(value, list) and len(value) == len(accepted) and all(map(fits, value, accepted))
    return value == accepted and isinstance(value, bool) == isinstance(accepted, bool)
