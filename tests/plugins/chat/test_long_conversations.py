"""The work on one conversation is linear in its turns. It is counted in rendered messages, and not timed."""

import pytest

from headrace.plugins.chat import jinja
from headrace.plugins.chat.masks import Masker
from headrace.plugins.chat.template import ChatTemplate
from tests import tiny
from tests.support import chat, stock_templates


def long_chat(turns, system_every=0):
    messages = chat(*(f"{side}{turn}" for turn in range(turns) for side in "qa"))["messages"]
    for turn in range(turns - system_every, 0, -system_every) if system_every else ():
        messages.insert(2 * turn, {"role": "system", "content": f"Note {turn}."})
    return {"messages": messages}


def use_template(project, name):
    project.model = project.folder / "model"
    tiny.tokenizer_for(stock_templates()[name].read_text()).save_pretrained(project.model)


@pytest.mark.parametrize(
    ("template", "system_every", "keys"),
    [
        ("qwen2_5", lambda turns: turns // 2, {"seq_len": 16000}),
        ("qwen2_5", lambda turns: 2, {"seq_len": 16000}),
        ("deepseekv3", lambda turns: turns // 2, {"seq_len": 16000}),
        ("qwen3", lambda turns: 0, {"seq_len": 256}),
        ("qwen2_5", lambda turns: 0, {"seq_len": 256, "only_last": True, "augment": ["turn_prefixes"]}),
    ],
)
def test_four_times_the_turns_take_at_most_five_times_the_work(
    fresh, monkeypatch, template, system_every, keys
):
    render, counts = ChatTemplate.render, []

    def counting(self, messages, *arguments, **options):
        counts[-1] += len(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    use_template(fresh, template)
    for turns in (60, 240):
        counts.append(0)
        fresh.job([long_chat(turns, system_every(turns))], **keys).prepare()
    assert 0 < counts[1] <= 5 * counts[0]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "deepseekv3", "llama3_1"])
@pytest.mark.parametrize("keys", [{}, {"only_last": True, "augment": ["turn_prefixes"]}])
def test_the_shortcuts_change_no_sample(fresh, monkeypatch, template, keys):
    use_template(fresh, template)
    job = fresh.job([long_chat(70, 9)], seq_len=500, **keys)
    samples, notes = job.inspect(), job.prepare()["notes"]
    monkeypatch.setattr("headrace.plugins.chat.kind._MIN_MESSAGES_TO_MEASURE", 10**6)
    monkeypatch.setattr(Masker, "_find_spans_fast", lambda *_: None)
    job.store = job.folder / "other"
    assert job.inspect() == samples
    losses = [
        {note: count for note, count in each.items() if "extra seq" not in note}
        for each in (notes, job.prepare()["notes"])
    ]
    assert losses[0] == losses[1] != {}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "after 0.2 seconds",
        ),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            "after 0.2 seconds",
        ),
        ("{{ 9 ** (9 ** 9) }}", "far too large"),
        ("{{ 10 ** 11 * 'a' }}", "far too large"),
    ],
)
def test_a_template_that_does_not_end_is_stopped(fresh, monkeypatch, source, cause):
    monkeypatch.setattr(jinja, "MAX_RENDER_SECONDS", 0.2)
    fresh.write("t.jinja", source)
    assert cause in fresh.job([chat("q", "a")], chat_template="t.jinja").refusal()
