"""Reads `example_model_solutions.jsonl` of openai/grade-school-math, with four solutions on each line."""

from collections.abc import Iterator
from typing import Any

from headrace.plugin import Converter

SYSTEMS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


class Solutions(Converter):
    """Makes a trajectory of each solution. Equal prompts form a group, so none needs a group id."""

    def convert(self, raw: dict[str, Any]) -> Iterator[dict[str, Any]]:
        for system in SYSTEMS:
            yield {
                "prompt": raw["question"],
                "completion": raw[system]["solution"],
                "reward": raw[system]["is_correct"],
            }
