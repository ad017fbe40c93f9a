"""`headrace generate` with a chat model: one question, a file of conversations, or an interactive chat."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from headrace.cli.chat_files import read_conversations
from headrace.errors import JobError
from headrace.plugin import Generation, Notes
from headrace.plugin.reply import describe_reply, format_parts
from headrace.plugins.chat.conversation import Call, Conversation, Message
from headrace.plugins.chat.options import apply_context_options
from headrace.plugins.chat.session import ChatSession, Response
from headrace.plugins.chat.settings import RenderingOptions, RenderingSettings
from headrace.plugins.chat.tool_files import read_tool_file
from headrace.plugins.language.generate_command import write_output
from headrace.strings.escape import escape_control_chars


@dataclass(frozen=True)
class ChatFlags:
    """The flags of `headrace generate` that only a chat model takes."""

    system: str | None
    tools: Path | None
    conversation: Path | None
    is_interactive: bool


class Chat:
    """One call of the command. `settings` and `options` are the job's, if there is one."""

    def __init__(
        self, request: Generation, flags: ChatFlags, settings: RenderingSettings, options: RenderingOptions
    ) -> None:
        self._request = request
        self._flags = flags
        self._options = options
        for given in filter(None, (flags.conversation, flags.tools)):
            if request.out and request.out.exists() and given.exists() and request.out.samefile(given):
                raise JobError(f"--out would overwrite {given}. Name another file.")
        self._tools = read_tool_file(flags.tools) if flags.tools else ""
        pairs = (
            read_conversations(flags.conversation, options.fields)
            if flags.conversation
            else [("", Conversation([]))]
        )
        self._origins = [origin for origin, _ in pairs]
        self._conversations = [self._apply_flags(*pair) for pair in pairs]
        if len(pairs) > 1 and flags.is_interactive:
            raise JobError(
                f"--interactive continues one conversation, and {flags.conversation} has {len(pairs):,}."
            )
        self._session = ChatSession(request, settings)
        if not flags.conversation and (request.prompt or not flags.is_interactive):
            self._conversations[0].messages.append(self._session.build_question(request.prompt))

    def answer(self) -> tuple[dict[str, Any], str]:
        """Return the result for `--json`, and the text to print otherwise. Write the file of `--out`."""
        responses = self._session.respond(self._conversations)
        if not self._flags.conversation:
            write_output(self._request.out, responses[0].text)
            return responses[0].describe(), _format(responses[0])
        replies = [
            {"record": origin, **each.describe()}
            for origin, each in zip(self._origins, responses, strict=True)
        ]
        lines = "".join(json.dumps(reply, ensure_ascii=False) + "\n" for reply in replies)
        write_output(self._request.out, lines)
        text = _format(responses[0]) if len(responses) == 1 else lines.removesuffix("\n")
        if self._request.out and len(responses) > 1:
            text = f"Wrote {len(replies):,} replies to {self._request.out}"
        return {"text": text, "replies": replies}, text

    def talk(self, stdout: TextIO) -> None:
        """Take turns with the user until the input ends. After tool calls, the user gives their results."""
        (conversation,) = self._conversations
        messages = conversation.messages
        if sys.stdin.isatty():
            print("/reset forgets the conversation, and /quit or Ctrl-D ends it.", file=sys.stderr)
        while True:
            if messages and messages[-1].role in ("user", "tool"):
                (response,) = self._session.respond([conversation])
                print(escape_control_chars(_format(response)), file=stdout, flush=True)
                messages.append(_to_message(response, len(messages)))
                for call in messages[-1].calls:
                    if (result := _ask(f"result of {call.name}> ")) is None:
                        return
                    messages.append(Message("tool", result, call_id=call.id, name=call.name))
            elif (line := _ask("> ")) is None or line.strip() == "/quit":
                return
            elif line.strip() == "/reset":
                messages[:] = [message for message in messages[:1] if message.role == "system"]
            elif line.strip():
                is_first = all(message.role == "system" for message in messages)
                messages.append(self._session.build_question(line) if is_first else Message("user", line))

    def _apply_flags(self, origin: str, conversation: Conversation) -> Conversation:
        if self._flags.system:
            if any(message.role == "system" for message in conversation.messages[:1]):
                raise JobError(f"{origin} has a system prompt of its own, so leave out --system.")
            conversation.messages.insert(0, Message("system", self._flags.system))
        if self._tools and conversation.tools:
            raise JobError(f"{origin} has tools of its own, so leave out --tools.")
        conversation.tools = conversation.tools or self._tools
        # The job's own `system` and `tools` are what the model was trained with. The flags overrule them.
        flags = {"system": self._flags.system, "tools": self._flags.tools}
        overruled = {key: None for key, flag in flags.items() if flag}
        apply_context_options(conversation, self._options.model_copy(update=overruled), Notes())
        return conversation


def _ask(prompt: str) -> str | None:
    """Read a line, or return None at the end of the input."""
    try:
        return input(escape_control_chars(prompt) if sys.stdin.isatty() else "")
    except EOFError:
        return None


def _format(response: Response) -> str:
    return format_parts(describe_reply(response.reply)) if response.reply.tool_calls else response.text


def _to_message(response: Response, position: int) -> Message:
    reply = response.reply
    calls = tuple(
        Call(name, json.dumps(arguments), f"call{position:03d}{number:02d}")
        for number, (name, arguments) in enumerate(reply.tool_calls)
    )
    return Message("assistant", reply.content, reply.reasoning, calls)
