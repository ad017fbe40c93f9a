"""`headrace generate` for a chat model: renders conversations, generates, and parses the replies."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from headrace.errors import JobError
from headrace.plugin import Generation, Reply
from headrace.plugin.examples import Completion
from headrace.plugin.reply import describe_reply
from headrace.plugins.chat.conversation import IMAGE, Conversation, Image, Message
from headrace.plugins.chat.reply_parser import ReplyParser
from headrace.plugins.chat.settings import RenderingSettings
from headrace.plugins.chat.template import ChatTemplate, RenderError
from headrace.plugins.language.generate_command import TextGenerator

log = logging.getLogger(__name__)


class Response(NamedTuple):
    """The model's answer to one conversation."""

    text: str
    """What it has generated, without special tokens."""
    reply: Reply

    def describe(self) -> dict[str, Any]:
        return {"text": self.text, **describe_reply(self.reply)}


class ChatSession:
    """Answers conversations with the request's model. `settings` are the job's, for template variables."""

    def __init__(self, request: Generation, settings: RenderingSettings) -> None:
        self._request = request
        self._settings = settings
        self._generator = TextGenerator(request, is_chat=True)

    def build_question(self, text: str) -> Message:
        """Return a user's message, with the request's image if it has one."""
        return (
            Message("user", IMAGE + text, images=(Image(""),))
            if self._request.given
            else Message("user", text)
        )

    def respond(self, conversations: Sequence[Conversation]) -> list[Response]:
        prompts = list(map(self._render, conversations))
        decode, responses = self._generator.tokenizer.decode, []
        continuations = self._generator.continue_texts(prompts)
        for conversation, prompt, (_, ids, is_truncated) in zip(
            conversations, prompts, continuations, strict=True
        ):
            parser, tools = self._parsers[bool(conversation.tools)], json.loads(conversation.tools or "[]")
            reply = parser.parse(Completion(decode(ids), is_truncated), prompt, tools)
            responses.append(Response(decode(ids, skip_special_tokens=True), reply))
        if count := sum(response.reply.is_truncated for response in responses):
            subject = "The reply ends" if len(responses) == 1 else f"{count:,} replies end"
            log.info("%s at the limit of tokens. --max-tokens raises it.", subject)
        return responses

    def _render(self, conversation: Conversation) -> str:
        """Return the prompt. Raise `JobError` if the template refuses it, or omits its tools or system."""
        messages, name = conversation.messages, self._request.model.name
        template = self._templates[bool(conversation.tools)]
        try:
            prompt = template.render(messages, conversation.tools, add_generation_prompt=True)
        except RenderError as error:
            raise JobError(f"The chat template of {name} refuses the conversation: {error}") from None
        if conversation.tools and prompt == template.render(messages, "", add_generation_prompt=True):
            raise JobError(
                f"The chat template of {name} does not show tools, so the model would not see them. "
                "Use a model that was trained with a `chat_template` that does."
            )
        if messages[0].role == "system" and messages[0].content.strip() not in prompt:
            raise JobError(f"The chat template of {name} does not show a system prompt.")
        return prompt

    @cached_property
    def _templates(self) -> dict[bool, ChatTemplate]:
        """The model's template for conversations without tools, and with them."""
        processor, tokenizer = self._generator.processor, self._generator.tokenizer
        stored = processor.chat_template or tokenizer.chat_template
        sources = stored if isinstance(stored, dict) else {"default": stored}
        variables = {**tokenizer.special_tokens_map, **self._settings.chat_template_kwargs}
        image_token = str(getattr(processor, "image_token", "")) if self._request.given else ""
        return {
            has_tools: ChatTemplate(
                sources.get("tool_use" if has_tools else "default") or sources["default"],
                variables,
                self._settings.template_date,
                image_token,
            )
            for has_tools in (False, True)
        }

    @cached_property
    def _parsers(self) -> dict[bool, ReplyParser]:
        stops = self._generator.tokenizer.convert_ids_to_tokens(self._generator.stop_ids)
        own = self._request.model.read_json("tokenizer_config.json").get("response_template")
        return {key: ReplyParser(each, filter(None, stops), own) for key, each in self._templates.items()}
