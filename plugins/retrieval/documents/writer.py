"""Has a model write questions for passages, on this machine or behind an OpenAI-compatible API."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from headrace.errors import JobError
from headrace.models import Model
from headrace.models.server import Server
from headrace.plugin import Generation
from headrace.plugin.reply import read_message
from headrace.plugins.retrieval.settings import QuestionWriter
from headrace.settings.job import PrecisionSetting
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.reply_cache import ReplyCache

log = logging.getLogger(__name__)

_REQUEST = """\
Here is a passage of a document:

{passage}

Write {wanted} that someone might type into a search box, and that this passage answers. Name the subject, \
since the reader has not seen the passage. Put each question on a line of its own, and write nothing else."""

_SERVER_MAX_TOKENS = 2048
_LOCAL_TOKENS_PER_QUESTION = 40
_PASSAGES_PER_CALL = 64
_QUESTION = re.compile(
    r"^(?:[-*•\s\"\u201c]|\d+[.)]|(?:q|question) ?\d*[:.])*+([^\n?\uff1f]{6,300}[?\uff1f])",
    re.IGNORECASE | re.MULTILINE,
)


def write_questions(
    passages: Sequence[str],
    settings: QuestionWriter,
    model: Model | None,
    store: Store,
    precision: PrecisionSetting | None,
) -> list[list[str]]:
    """Return the questions for each passage. `model` is None for a server. Replies are cached by passage."""
    wanted = "one question" if settings.count == 1 else f"{settings.count} different questions"
    chats = [[{"role": "user", "content": _REQUEST.format(passage=text, wanted=wanted)}] for text in passages]
    keys = list(map(digest_value, chats))
    with ReplyCache(store, name_cache(settings, model), str) as cache:
        missing = {key: chat for key, chat in zip(keys, chats, strict=True) if key not in cache}
        if missing and model:
            max_tokens = settings.max_tokens or _LOCAL_TOKENS_PER_QUESTION * settings.count
            answers = _ask_local(
                list(missing.values()), Generation(model, "", None, None, max_tokens, None, 0, precision)
            )
        else:
            answers = _ask_server(list(missing.values()), settings, store)
        for key, answer in zip(missing, answers, strict=True):
            cache[key] = answer
        replies = [cache[key] for key in keys]
    return [parse_questions(reply)[: settings.count] for reply in replies]


def name_cache(settings: QuestionWriter, model: Model | None) -> object:
    """Return what decides the reply to a request, which is the key of a `ReplyCache`."""
    return "questions", model.identity if model else (settings.url, settings.model), settings.max_tokens


def parse_questions(reply: str) -> list[str]:
    """Return the distinct lines of a reply that ask something, without their bullets and numbers."""
    answer = reply.rpartition("</think>")[2].partition("<think>")[0]
    return list(dict.fromkeys(" ".join(question.split()) for question in _QUESTION.findall(answer)))


def _ask_server(chats: list[Any], settings: QuestionWriter, store: Store) -> Iterator[str]:
    if chats:
        requests = [
            {"messages": chat, "max_tokens": settings.max_tokens or _SERVER_MAX_TOKENS} for chat in chats
        ]
        choices = Server(str(settings.url), settings.model, settings.api_key).complete(requests, store)
        yield from (read_message(choice.message).content for choice in choices)


def _ask_local(chats: list[Any], request: Generation) -> Iterator[str]:
    from headrace.plugins.language.generate_command import TextGenerator  # it imports torch

    generator = TextGenerator(request, is_chat=True)
    tokenizer = generator.tokenizer
    if not tokenizer.chat_template:
        raise JobError(f"pairs.questions: {request.model.name} has no chat template. Name a chat model.")
    for start in range(0, len(chats), _PASSAGES_PER_CALL):
        log.info("Writing questions: %d of %d passages are done.", start, len(chats))
        prompts = tokenizer.apply_chat_template(
            chats[start : start + _PASSAGES_PER_CALL],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        yield from (
            tokenizer.decode(each.ids, skip_special_tokens=True) for each in generator.continue_texts(prompts)
        )
