"""`headrace generate` with a system prompt, tools, conversations and turns."""

import io
import json
import shutil

import pytest

from headrace.cli.main import main
from headrace.plugins.language.generation import Generator
from tests import tiny
from tests.support import ROOT, chat

TOOL = {"type": "function", "function": {"name": "grind", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "grind", "arguments": {"kg": 2}}</tool_call>'


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    """Runs the command, and keeps the prompts. The model's replies can be dictated."""
    tokenizer = tiny.tokenizer_for((ROOT / "plugins/chat/chatml.jinja").read_text(), "<|im_end|>")
    model, real = tiny.save_model(tmp_path / "model", tokenizer=tokenizer), Generator.generate

    def noting(self, prompts, *rest):
        run.prompts += [tokenizer.decode(prompt.ids) for prompt in prompts]
        for each in real(self, prompts, *rest):
            yield each._replace(ids=tokenizer.encode(run.dictated.pop(0))) if run.dictated else each

    def run(*arguments, code=0):
        assert main(["generate", str(model), "--max-tokens", "4", *map(str, arguments)]) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    run.prompts, run.dictated = [], []
    monkeypatch.setattr(Generator, "generate", noting)
    return run


@pytest.mark.parametrize("tools", [[TOOL], {"tools": [TOOL]}, TOOL["function"]])
def test_a_system_prompt_and_tools_reach_the_model_and_calls_come_back(fresh, generate, tools):
    generate.dictated = [CALL]
    file = fresh.write("tools.json", json.dumps(tools, indent=1))
    result = json.loads(generate("Flour?", "--system", "Be brief.", "--tools", file, "--json"))
    assert result["tool_calls"] == [{"name": "grind", "arguments": {"kg": 2}}]
    assert all(text in generate.prompts[0] for text in ('"grind"', "system\nBe brief.", "user\nFlour?"))


def test_a_file_of_conversations_gives_the_reply_of_each_alone(fresh, generate):
    file = fresh.write("chats.jsonl", [chat("One?", "1.", "Two?", "Left out."), {"prompt": "Three?"}])
    assert "overwrite" in generate("--conversation", file, "--out", file, code=2)
    generate("--conversation", file, "--out", fresh.folder / "out.jsonl")
    first, second = map(json.loads, (fresh.folder / "out.jsonl").read_text().splitlines())
    assert generate.prompts[0].endswith("Two?<|im_end|>\n<|im_start|>assistant\n")
    assert second["record"].endswith("chats.jsonl:2")
    assert second["text"] == json.loads(generate("Three?", "--json"))["text"]
    messages = fresh.write("one.json", json.dumps(chat("One?", "1.", "Two?")["messages"]))
    assert json.loads(generate("--conversation", messages, "--json"))["replies"][0]["text"] == first["text"]


def test_conversations_are_read_from_an_archive(fresh, generate):
    fresh.write("data/chats.jsonl", [chat("One?"), chat("Two?")])
    archive = shutil.make_archive(fresh.folder / "chats", "zip", fresh.folder / "data")
    replies = json.loads(generate("--conversation", archive, "--json"))["replies"]
    assert [reply["record"] for reply in replies] == [f"{archive}/chats.jsonl:{line}" for line in (1, 2)]


def test_an_interactive_chat_keeps_its_history_and_takes_tool_results(fresh, generate, monkeypatch):
    generate.dictated = [CALL, "Done.", "Hello."]
    monkeypatch.setattr("sys.stdin", io.StringIO("Flour?\nground\n/reset\nHi\n"))
    printed = generate("--interactive", "--tools", fresh.write("tools.jsonl", [TOOL]))
    assert printed.splitlines() == ['grind({"kg": 2})', "Done.", "Hello."]
    assert f"{CALL}<|im_end|>\n<|im_start|>tool\nground" in generate.prompts[1]
    assert "Flour?" not in generate.prompts[2]


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--conversation", '{"prompt": "A"}\n{oops\n', "file.jsonl:2"),
        ("--conversation", '{"words": "A"}\n', "unknown layout"),
        ("--conversation", "", "holds no records"),
        ("--tools", '{"type": "function"}\n', "file.jsonl"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(fresh, generate, flag, content, message):
    assert message in generate(
        *["Hi"] * (flag == "--tools"), flag, fresh.write("file.jsonl", content), code=2
    )


def test_tools_that_the_template_would_drop_are_refused(fresh, capsys):
    assert main(["generate", str(fresh.model), "Hi", "--tools", str(fresh.write("t.jsonl", [TOOL]))]) == 2
    assert "tools" in capsys.readouterr().err
