"""What the kinds with conversations need for `scorers`: examples from conversations, and parsed replies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.models import Model
from headrace.plugin import Generation, Notes
from headrace.plugin.examples import Completion, Example, HasExamples, ParseReply
from headrace.plugin.reply import Reply, read_message
from headrace.plugins.chat.conversation import IMAGE, Conversation
from headrace.plugins.chat.openai_format import inline_images, to_openai_message, to_openai_prompt
from headrace.plugins.chat.placeholders import PLACEHOLDER
from headrace.plugins.chat.rendering import RenderingKind
from headrace.plugins.chat.reply_parser import PROMPT_END_TOKENS, ReplyParser
from headrace.plugins.chat.truncation import locate_replies

RecordT = TypeVar("RecordT")
SampleT = TypeVar("SampleT")

_ROLE_NAMES = ("user", "assistant", "model", "tool")


class ReplyingKind(HasExamples, RenderingKind[RecordT, SampleT]):
    """A kind whose conversations can be scored. A subclass calls `iter_examples` in `make_examples`."""

    @classmethod
    def generate(cls, wanted: Generation) -> dict[str, Any]:
        """Answer the prompt as a user's message. The command itself offers more: see `headrace.cli.chat`."""
        from headrace.plugins.chat.session import ChatSession  # imports torch

        session = ChatSession(wanted, cls.Settings())
        return session.respond([Conversation([session.build_question(wanted.prompt)])])[0].describe()

    def quote_turn(self, ids: NDArray[Any]) -> str:
        is_special = np.isin(ids, list(self.encoder.vocabulary.added.values()))
        runs = np.split(np.arange(len(ids)), np.flatnonzero(is_special))
        texts = [self.encoder.decode(ids[run[~is_special[run]]].tolist()).strip() for run in runs]
        turns = [text for text in texts if text and text.lower() not in _ROLE_NAMES]
        heading, _, body = (turns[-1] if turns else "").partition("\n")
        return (body if heading.lower() in _ROLE_NAMES else f"{heading}\n{body}").strip()

    def iter_examples(
        self, record_id: str, conversation: Conversation, values: Mapping[str, Any]
    ) -> Iterator[Example]:
        """Yield an example for each trained reply that fits `seq_len`, or one for a prompt without any.

        The prompt is cut from the very tokens that training has, so it is the context that training gave.
        """
        messages, indices = conversation.messages, conversation.reply_indices()
        sequences = self.render(conversation, Notes())
        encoded = self.encode([sequence.text for sequence in sequences], exact=True)
        spans = locate_replies(self.encoder, encoded, sequences)
        for number, index in enumerate(indices or [len(messages)]):
            offset = encoded.offsets[spans.sequence_indices[number]]
            start, end = int(spans.starts[number]), int(spans.ends[number])
            if end - offset > self.seq_len:
                continue
            prompt = to_openai_prompt(messages[:index], conversation.tools)
            yield Example(
                record_id,
                encoded.ids[offset : start if indices else end].tolist(),
                [image.source for message in messages[:index] for image in message.images],
                msgspec.json.encode({**values, **prompt}, enc_hook=str).decode(),
                json.dumps(to_openai_message(messages[index])) if indices else "",
                end - start if indices else 0,
            )

    def build_record(self, example: Example) -> dict[str, Any]:
        record: dict[str, Any] = json.loads(example.values)
        for message in record["messages"]:
            message["content"] = message["content"].replace(IMAGE, PLACEHOLDER)
        if example.reference:
            record["reference"] = read_message(json.loads(example.reference))
        return record

    def build_request(self, example: Example) -> dict[str, Any]:
        values = json.loads(example.values)
        images = (bytes(self.store.get(name)) for name in example.images)
        request = {
            "messages": inline_images(values["messages"], images),
            "tools": values["tools"],
            "chat_template_kwargs": json.loads(self.recipe["variables"]),
        }
        return {key: value for key, value in request.items() if value}

    def create_parser(self, model: Model, examples: Sequence[Example]) -> ParseReply:
        response_template = model.read_json("tokenizer_config.json").get("response_template")
        parsers = {
            has_tools: ReplyParser(
                self.find_masker(has_tools=has_tools).finder.template, self.recipe["stops"], response_template
            )
            for has_tools in (False, True)
        }
        if any(self.build_record(e)["reference"].tool_calls for e in examples if "tool_calls" in e.reference):
            parsers[True].check_reads_calls()

        def parse(example: Example, completion: Completion) -> Reply:
            tools = json.loads(example.values).get("tools") or ()
            prompt_end = self.encoder.decode(example.prompt_ids[-PROMPT_END_TOKENS:])
            return parsers[bool(tools)].parse(completion, prompt_end, tools)

        return parse
