"""Masks on every stock template in the installed `trl`, against `transformers` and TRL's own marks."""

import json
import re
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import JobError
from headrace.models.resolve import find_model
from headrace.plugin import Notes
from headrace.plugins.chat.kind import Chat, ChatOptions
from headrace.plugins.chat.masks import Masker
from headrace.plugins.chat.reply_finder import ReplyFinder
from headrace.plugins.chat.template import ChatTemplate, RenderError
from headrace.store import Store
from headrace.tokenizer.resolve import resolve_tokenizer
from headrace.tokenizer.vocabulary import load_vocabulary
from tests import tiny
from tests.support import Project, chat, stock_templates

TEMPLATES = stock_templates()
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": [],
}
TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Tdescribed", "parameters": PARAMETERS},
}


def calling(*cities, **keys):
    calls = [
        {
            "id": f"call{city:_>5}".replace("_", "0"),
            "type": "function",
            "function": {"name": "weather", "arguments": {"city": city}},
        }
        for city in cities
    ]
    return {"role": "assistant", "tool_calls": calls, **keys}


def result(city):
    return {
        "role": "tool",
        "tool_call_id": calling(city)["tool_calls"][0]["id"],
        "name": "weather",
        "content": f"R{len(city)}sunny",
    }


def thinking(text, why):
    return {"role": "assistant", "content": text, "reasoning_content": why}


class Stock:
    def __init__(self, folder, name):
        self.name, self.source = name, TEMPLATES[name].read_text()
        self.tokenizer = tiny.tokenizer_for(self.source)
        self.tokenizer.save_pretrained(folder / "model")
        self.project = Project(folder, folder / "store", folder / "model")

    def job(self, record):
        return self.project.job([record], seq_len=16000, template_date=date.today())

    def reference(self, record, **options):
        """What `transformers` gives for the record, in each form of it that the template takes."""
        for parts in (False, True):
            for arguments_as_text in (False, True):
                for no_content in ({}, {"content": ""}):
                    messages = json.loads(
                        json.dumps([no_content | message for message in record["messages"]])
                    )
                    for message in messages:
                        if parts and "content" in message:
                            message["content"] = [{"type": "text", "text": message["content"]}]
                        for call in message.get("tool_calls", []) if arguments_as_text else []:
                            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
                    try:
                        yield self.tokenizer.apply_chat_template(
                            messages, tools=record.get("tools"), **options
                        )
                    except Exception:
                        continue

    def renders(self, record, strings):
        return any(all(each in text for each in strings) for text in self.reference(record, tokenize=False))

    def check(self, record, replies, others):
        samples = self.job(record).inspect()
        spans = [span for sample in samples for span in sample["trained"]]
        assert len(spans) == len(replies)
        everything = [string for reply in replies for string in reply] + others
        for span, reply in zip(spans, replies, strict=True):
            assert [string for string in everything for _ in range(span.count(string))] == reply
            assert span.endswith(tuple(self.tokenizer.all_special_tokens))
        ids = samples[-1]["input_ids"]
        references = [each["input_ids"] for each in self.reference(record)]
        if self.name.startswith("glm"):  # it writes no stop token, so one is appended
            assert ids[:-1] in references
        elif self.name in ("lfm2_2_5_v4", "lfm2_2_5_vl_v2"):  # only its prompt shows the last reasoning
            history = record | {"messages": record["messages"][:-1]}
            prompt = next(self.reference(history, add_generation_prompt=True, tokenize=False))
            assert self.tokenizer.decode(ids).strip() == prompt + spans[-1]
        else:
            assert ids in references
        return spans


@pytest.fixture(scope="module", params=TEMPLATES)
def stock(request, tmp_path_factory):
    return Stock(tmp_path_factory.mktemp("stock"), request.param)


def test_the_wheel_has_the_templates():
    assert len(TEMPLATES) >= 108


def test_a_plain_chat_trains_each_reply_once_through_its_stop_token(stock):
    record = chat("Uone", "Aone", "Utwo", "Atwo", "Uthree", "Athree")
    spans = stock.check(record, [["Aone"], ["Atwo"], ["Athree"]], ["Uone", "Utwo", "Uthree"])

    twin = TEMPLATES[stock.name].with_name(f"{stock.name}_training.jinja")
    if twin.exists() and not stock.name.startswith(("glm", "olmo3_instruct")):  # those twins stop otherwise
        options = {"chat_template": twin.read_text(), "return_assistant_tokens_mask": True}
        marked = [
            stock.tokenizer.decode(
                [t for t, on in zip(each["input_ids"], each["assistant_masks"], strict=True) if on]
            )
            for each in stock.reference(record, **options)
        ]
        assert any(spans[-1][spans[-1].index("Athree") :] in text for text in marked)


def test_calls_are_trained_wherever_the_template_renders_them(stock):
    record = chat("Uone", calling("Paris"), result("Paris"), "Aone", "Utwo", "Atwo", tools=[TOOL])
    if not stock.renders(record, ["Tdescribed"]):
        assert "template" in stock.job(record).refusal()
        del record["tools"]
    if stock.renders(record, ["Paris", "R5sunny"]):
        stock.check(record, [["Paris"], ["Aone"], ["Atwo"]], ["Uone", "Utwo", "R5sunny", "Tdescribed"])
    else:
        assert "template" in stock.job(record).refusal()


def test_reasoning_is_trained_wherever_the_template_renders_it(stock):
    record = chat("Uone", thinking("Aone", "Tone"), "Utwo", thinking("Atwo", "Ttwo"))
    if stock.renders(record, ["Ttwo"]):
        stock.check(record, [["Tone", "Aone"], ["Ttwo", "Atwo"]], ["Uone", "Utwo"])
    else:
        assert "chat_template" in stock.job(record).refusal()


_TEXTS = st.sampled_from(
    ["Yes.", " padded \n", "é 日本", "<think>\nhm\n</think>\n\nSo.", "<tool_response>x</tool_response>"]
)
_REPLIES = st.builds(
    lambda text, why, weight: thinking(text, why) | {"weight": weight},
    _TEXTS,
    st.sampled_from(["", "", "Because."]),
    st.sampled_from([1, 1, 0]),
)
_TOOL_USES = st.sampled_from(
    [
        [calling("Paris"), result("Paris")],
        [calling("Rome", reasoning_content="Look."), result("Rome")],
        [calling("Oslo", "Paris"), result("Oslo"), result("Paris")],
    ]
)
_ROUNDS = st.builds(
    lambda system, text, uses, reply: [
        *system,
        {"role": "user", "content": text},
        *(m for use in uses for m in use),
        reply,
    ],
    st.sampled_from([[], [], [], [{"role": "system", "content": "Now be formal."}]]),
    _TEXTS,
    st.lists(_TOOL_USES, max_size=2),
    _REPLIES,
)
_RECORDS = st.builds(
    lambda system, rounds, tools, only_last: {
        "messages": [*system, *(m for each in rounds for m in each), *chat("End?", "End.")["messages"]],
        "tools": tools,
        "only_last": only_last,
    },
    st.sampled_from([[], [{"role": "system", "content": "Be brief."}]]),
    st.lists(_ROUNDS, max_size=3),
    st.sampled_from([[], [TOOL]]),
    st.booleans(),
)


@settings(max_examples=6)
@given(records=st.lists(_RECORDS, min_size=5, max_size=5))
def test_the_fast_path_gives_the_masks_of_the_reference_path(stock, records):
    if not hasattr(stock, "finder"):
        store = Store.create(stock.project.store)
        name = resolve_tokenizer(find_model("model", stock.project.folder), store, fast=False).vocabulary
        vocabulary = load_vocabulary(store, name)
        stock.finder = ReplyFinder(
            ChatTemplate(stock.source, vocabulary.special_tokens_map, date.today()), vocabulary
        )
    masker = Masker(stock.finder)
    for record in records:
        conversation = Chat.parse(record, ChatOptions(), Notes())
        try:
            fast = masker.mask(conversation, "\0".join(conversation.strings()))
        except (JobError, RenderError):
            continue
        assert fast == masker.mask_reference(conversation)


def test_a_long_conversation_takes_about_one_rendering(tmp_path, monkeypatch):
    stock = Stock(tmp_path, "qwen2_5")
    rendered = []
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    records = [chat(*(f"{n} {turn}" for turn in range(40))) for n in range(50)]
    assert len(stock.project.job(records).trained()[-1]) == 20
    assert sum(rendered) < 1.2 * 50 * 40


def test_a_template_without_a_stop_token_is_refused(project):
    project.write("t.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    message = project.job([chat("a", "b")], chat_template="t.jinja").refusal()
    assert re.search("chat_template: .* no special token", message)
