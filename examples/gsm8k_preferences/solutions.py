"""Reads `example_model_solutions.jsonl` of openai/grade-school-math as rated replies to one prompt."""

from collections.abc import Iterator
from typing import Any

from headrace.plugin import Converter


class RatedSolutions(Converter):
    """Rates each solution by whether it is right, so that every right one is paired with every wrong one."""

    def convert(self, raw: dict[str, Any]) -> Iterator[dict[str, Any]]:
        solutions = [value for value in raw.values() if isinstance(value, dict)]
        yield {
            "prompt": raw["question"],
            "replies": [{"text": each["solution"], "rating": each["is_correct"]} for each in solutions],
        }
