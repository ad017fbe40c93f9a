"""Splits generated text into reasoning, content and tool calls, as a server would."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from headrace.errors import JobError
from headrace.plugin.examples import Completion
from headrace.plugin.reply import Reply, ToolCall, describe_malformed_call, read_message, split_reasoning
from headrace.plugins.chat.call_formats import CALL_FORMATS
from headrace.plugins.chat.probes import CALL, QUESTION, probe_tools
from headrace.plugins.chat.template import ChatTemplate, RenderError
from headrace.tokenizer.vocabulary import compile_literals

Tools = Sequence[Mapping[str, Any]]

PROMPT_END_TOKENS = 16
"""How much of a prompt `ReplyParser.parse` needs, to see whether the template has opened the reasoning."""

_PROBE_CALLS = (ToolCall("Qz0function", {"Qz0key": "Qz0value"}),)


class ReplyParser:
    """Parses the replies of a model that has this chat template and these stop tokens.

    `response_template` is the one in the model's tokenizer, if any. It serves if no built-in format does.
    """

    def __init__(
        self, template: ChatTemplate, stops: Iterable[str], response_template: Mapping[str, Any] | None
    ) -> None:
        candidates = [(each.template, each.has_untyped_values) for each in CALL_FORMATS]
        candidates += [(dict(response_template), True)] if response_template else []
        self._format: tuple[dict[str, Any], bool] | None = None
        probe = _render_probe(template, stops)
        for self._format in candidates if probe else ():
            if self.parse(Completion(probe), "", ()).tool_calls == _PROBE_CALLS:
                return
        self._format = None

    def check_reads_calls(self) -> None:
        """Raise `JobError` if the template's tool calls would be taken for plain text."""
        if self._format is None:
            raise JobError(
                "The chat template writes tool calls in no format that Headrace can parse. Use another "
                "`chat_template`, or a model whose tokenizer has a `response_template`."
            )

    def parse(self, completion: Completion, prompt_end: str, tools: Tools) -> Reply:
        """Return the reply. One whose calls are malformed keeps them in its content, and has an `error`."""
        text, is_truncated = completion.text, completion.is_truncated
        reasoning, rest = split_reasoning(text, prompt_end)
        if self._format is None:
            return Reply(text, content=rest, reasoning=reasoning, is_truncated=is_truncated)
        from transformers.utils.chat_parsing import parse_response  # slow to import

        template, has_untyped_values = self._format
        schemas: Any = tools if has_untyped_values else None
        try:
            message = parse_response(rest, template, prefix="", tools=schemas)
        except (ValueError, KeyError, RecursionError) as cause:
            error = describe_malformed_call(cause)
            return Reply(text, content=rest, reasoning=reasoning, error=error, is_truncated=is_truncated)
        message["reasoning"] = reasoning or message.get("thinking")
        return read_message(message, text, is_truncated=is_truncated)


def _render_probe(template: ChatTemplate, stops: Iterable[str]) -> str:
    """Return the reply that the template makes of the probe's call, or "" if it shows none."""
    with suppress(RenderError):
        prompt = template.render([QUESTION], probe_tools(), add_generation_prompt=True)
        text = template.render([QUESTION, CALL], probe_tools())
        reply = text.removeprefix(prompt).rpartition(QUESTION.content)[2]
        head, value, tail = reply.rpartition("Qz0value")
        if value:
            return head + value + compile_literals(stops).split(tail)[0]
    return ""
