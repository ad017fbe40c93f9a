"""Skeletons must give exactly the text and spans of the template itself."""

from datetime import date
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.plugins.chat import skeletons
from headrace.plugins.chat.conversation import Message
from headrace.plugins.chat.template import ChatTemplate
from tests import tiny
from tests.support import chat, stock_templates

TEXTS = st.lists(st.sampled_from(["a", "B", " ", "\n", "é", "<", "{", "'", "%s", "7"]), min_size=1).map(
    "".join
)


@cache
def traced_templates():
    found = {}
    for name, path in stock_templates().items():
        template = ChatTemplate(path.read_text(), {"bos_token": "<s>", "eos_token": "</s>"}, date(2025, 1, 1))
        if trace := template.trace(messages(["?"] * 4), ""):
            found[name] = template, *trace
    return found


def messages(texts):
    return [Message(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)]


@settings(max_examples=15)
@given(st.lists(TEXTS.filter(str.strip), min_size=4, max_size=4))
def test_a_trace_holds_for_every_plain_text(texts):
    assert {"qwen2_5", "llama3"} <= traced_templates().keys()
    for template, pieces, needs_stripped in traced_templates().values():
        plain = [text.strip() if needs_stripped else text for text in texts]
        if not any(markup in "\0".join(plain) for markup in template.markup):
            filled = "".join(plain[piece] if isinstance(piece, int) else piece for piece in pieces)
            assert filled == template.render(messages(plain), "")


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content | upper }}",
        "{{ m.content[:99] }}",
        "{{ m.content | tojson }}",
        "{{ m.content ~ '' }}",
        "{{ m.content.replace('x', 'y') }}",
        "{{ m.content.strip('.') }}",
        "{{ m.content if m.content | length < 99 else '' }}",
        "{{ '' if m.content == 'stop' else m.content }}",
        "{{ '' if 'stop' in m.content else m.content }}",
        "{{ m.content if m.content is sequence else '' }}",
        "{% set text %}{{ m.content }}{% endset %}{{ text | lower }}",
        "{% macro show() %}{{ m.content }}{% endmacro %}{{ show() | lower }}",
        "{% filter lower %}{{ m.content }}{% endfilter %}",
        "{% autoescape true %}{{ m.content }}{% endautoescape %}",
    ],
)
def test_a_template_that_looks_into_a_text_is_not_traced(body):
    def trace(body):
        source = f"{{% for m in messages %}}{body}{{% endfor %}}"
        return ChatTemplate(source, {}, date(2025, 1, 1)).trace(messages("qa"), "")

    assert trace("{{ '<' + m.content | trim }}") == (("<", 0, "<", 1), True)
    assert trace(body) is None


@pytest.mark.parametrize("content", ["m.content", "m.content | trim", "m.content | replace('!', '! !')"])
def test_a_job_gets_the_same_samples_without_them(fresh, monkeypatch, content):
    endings = ["", "", "é", " ", "<|im_end|>", "\n", "", "!"]
    records = [
        chat(f"{n}?{endings[n % 8]}", f"So{'o' * n}{endings[n % 7]}", *["And?", f"{n}."] * (n % 2))
        for n in range(60)
    ]
    fresh.write("t.jinja", tiny.CHATML.replace("m.content", content))
    job, original, filled = fresh.job(records, chat_template="t.jinja"), skeletons.Skeletons.fill, []

    def fill(*arguments):
        filled.append(original(*arguments))
        return filled[-1]

    monkeypatch.setattr(skeletons.Skeletons, "fill", fill)
    samples = job.ids(), job.trained()
    assert (len(list(filter(None, filled))) > 15) == ("replace" not in content)
    monkeypatch.setattr(skeletons.Skeletons, "fill", lambda *_: None)
    job.store = job.folder / "other"
    assert (job.ids(), job.trained()) == samples
