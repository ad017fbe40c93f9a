"""Writes an Ollama Modelfile. Ollama takes Go templates, so one is derived from the Jinja one's output."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from headrace.models import Model
from headrace.plugins.chat.conversation import Message
from headrace.plugins.chat.template import ChatTemplate, RenderError
from headrace.plugins.exporters.gguf.vocabulary import load_tokenizer

log = logging.getLogger(__name__)

_MARKER = "Qz0text"
_ROLES: dict[str, Any] = {"s": "system", "u": "user", "a": "assistant"}


class Layout(NamedTuple):
    """The texts that a chat template puts around the messages of a conversation without tools."""

    opening: str
    """Before the first question, if there is no system prompt."""
    before_system: str
    after_system: str
    """From a system prompt to the first question."""
    before_answer: str
    """From a question to an earlier answer."""
    after_answer: str
    """From an answer to the next question."""
    before_reply: str
    """From the last question to the reply to generate."""


def write_modelfile(model: Model, recipe: Mapping[str, Any], gguf_file: Path) -> None:
    """Write `Modelfile` beside the GGUF file."""
    tokenizer, lines = load_tokenizer(model), [f"FROM ./{gguf_file.name}"]
    if "templates" in recipe:
        variables = tokenizer.special_tokens_map | json.loads(recipe["variables"])
        source = tokenizer.get_chat_template()
        layout = find_layout(ChatTemplate(source, variables, date.fromisoformat(recipe["date"])))
        if layout:
            adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id  # Ollama then adds it too
            lines.append(f'TEMPLATE """{_to_go_template(layout, tokenizer.bos_token if adds_bos else "")}"""')
        else:
            log.warning("The chat template cannot be written for Ollama, so the Modelfile has no TEMPLATE.")
    lines += [f'PARAMETER stop "{stop}"' for stop in recipe.get("stops", [])]
    gguf_file.with_name("Modelfile").write_text("\n".join(lines) + "\n", "utf-8")


def find_layout(template: ChatTemplate) -> Layout | None:
    """Return the template's layout, or None if longer conversations do not follow it."""

    def split(roles: str) -> list[str]:
        messages = [Message(_ROLES[role], _MARKER) for role in roles]
        return template.render(messages, "", add_generation_prompt=True).split(_MARKER)

    try:
        opening, before_answer, after_answer, before_reply = split("uau")
        before_system, after_system, _ = split("su")
        longer = [before_system, after_system, *[before_answer, after_answer] * 2, before_reply]
        if split("u") != [opening, before_reply] or split("suauau") != longer:
            return None
    except (RenderError, ValueError):
        return None
    return Layout(opening, before_system, after_system, before_answer, after_answer, before_reply)


def _to_go_template(layout: Layout, bos: str) -> str:
    opening, before_system = (_quote(text.removeprefix(bos)) for text in layout[:2])
    after_system, before_answer, after_answer, before_reply = map(_quote, layout[2:])
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}"
        f"{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f'{{{{ else if eq .Role "assistant" }}}}{before_answer}{{{{ .Content }}}}{after_answer}'
        f"{{{{ end }}}}{{{{ end }}}}{before_reply}"
    )


def _quote(text: str) -> str:
    """Escape what would open an action of the Go template, or end the Modelfile's string."""
    return re.sub(r'[{"\r]', lambda match: f'{{{{ "\\x{ord(match[0]):02x}" }}}}', text)
