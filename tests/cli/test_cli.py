import json
import subprocess
import sys

import pytest

from headrace.cli.commands.plugins import PluginsResult
from headrace.cli.main import main
from tests.support import chat, sums


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sources": ["date.jsonl"]}, "date.jsonl. Did you mean 'data.jsonl'?"),
        ({"sources": ["*.csv"]}, "No file matches"),
        ({"sources": ["ftp://host/a"]}, "no installed source reads ftp://"),
        ({"seq_length": 8}, "seq_length: unknown key. Did you mean 'seq_len'?"),
        ({"train": {"lora": {"rnak": 2}}}, "train.lora.rnak: unknown key. Did you mean 'rank'?"),
        ({"train": {"steps": 1, "epochs": 1}}, "`steps` or `epochs`, not both"),
        ({"train": {"learning_rate": 1}}, "Did you mean 'lr'?"),
        ({"train": {"lora": True}}, "expected a mapping ({} takes the defaults)"),
        ({"kind": "chta"}, "Did you mean 'chat'?"),
        ({"model": "./no/such/folder"}, "model: there is no folder"),
        ({"seq_len": 10**6}, "more than the 32768 positions"),
        ({"chat_template": "none.jinja"}, "chat_template: cannot read"),
        ({"augment": ["nowhere:Thing"]}, "cannot import 'nowhere'"),
        (
            {"sources": [{"path": "data.jsonl", "weight": 0}]},
            "sources[0].weight: input should be greater than 0",
        ),
        ({"sources": [{"path": "data.jsonl", "weight": 1}, "b"]}, "on all training sources or on none"),
        ({"sources": ["data.jsonl", "./data.jsonl"]}, "listed twice"),
        (
            {"sources": [{"path": "data.jsonl", "fields": {"question": "prompt"}}]},
            "{the name here: your name}",
        ),
    ],
)
def test_an_error_in_the_job_exits_2_with_one_message(project, keys, message):
    assert message in project.job(sums(1), **keys).refusal()


def test_an_unknown_hub_model_exits_2_before_any_server_starts(project, site, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    command = [
        sys.executable,
        "-m",
        "headrace",
        *project.job(sums(1), model="nobody/nothing").arguments("run"),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "'nobody/nothing' is neither a folder nor a model" in done.stderr


def test_inspect_marks_trained_text_and_keeps_data_from_driving_the_terminal(project):
    out = project.job([chat("\x1b[2J [bold]q", "a"), *sums(9)]).cli("inspect", "--limit", 2).out
    assert "\\x1b[2J [bold]q" in out
    assert "⟦a<|im_end|>⟧" in out
    assert out.count("data.jsonl:") == 2


def test_inspect_builds_only_the_parts_that_it_shows(fresh, monkeypatch):
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 500)
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 500)
    fresh.write("b.jsonl", sums(3, 500))
    out = fresh.job(sums(200), sources=["data.jsonl", "b.jsonl"]).cli("inspect", "--limit", 9, "--json").out
    assert [json.loads(line)["record"] for line in out.splitlines()] == [
        f"data.jsonl:{n}" for n in range(1, 10)
    ]
    assert fresh.prepare()["parts"]["built"] > 30


def test_the_summary_shows_the_account_and_the_metrics(fresh):
    out = fresh.job([*sums(30), *sums(2)], holdout=0.2, train={"steps": 1}).cli("run").out
    assert all(
        text in out
        for text in ("2  dropped: duplicate", "Parts: 1 built", "perplexity", "Model after 1 step")
    )


def test_plugins_lists_what_is_installed(capsys):
    assert main(["plugins", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert list(listed) == list(PluginsResult.__annotations__)
    assert {"chat", "text"} <= listed["kinds"].keys()
    assert not [text for group in listed.values() for text in group.values() if not text or "Cannot" in text]


def test_pool_workers_import_neither_torch_nor_transformers(fresh):
    fresh.write(
        "spy.py",
        "import sys\nfrom headrace.plugins.chat.kind import Chat\n"
        "class Spy(Chat):\n"
        "    def tokenize(self, samples, notes, exact):\n"
        "        done = super().tokenize(samples, notes, exact=exact)\n"
        "        notes.update({'torch', 'transformers', 'prefect', 'tokie'} & set(sys.modules))\n"
        "        return done\n",
    )
    command = [sys.executable, "-m", "headrace", *fresh.job(sums(2), kind="spy:Spy").arguments("prepare")]
    report = json.loads(subprocess.check_output([*command, "--direct", "--json", "--workers", "2"]))
    assert report["notes"] == {"tokie": 1}


def test_inspect_reports_drops_and_ends_well_in_a_closed_pipe(fresh):
    assert "1 duplicate" in fresh.job([*sums(900), *sums(1)]).cli("inspect").err
    command = [sys.executable, "-m", "headrace", *fresh.arguments("inspect", "--all")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0


def test_generate_answers_with_the_jobs_current_model_or_any_other(fresh, bert, capsys):
    import transformers

    assert "no current model yet" in fresh.job(sums(9), train={"steps": 2, "lr": 0.05}).refusal(
        "generate", "Hi"
    )
    folder = fresh.report("run")["model"]
    tokenizer, model = (
        each.from_pretrained(folder)
        for each in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    inputs = tokenizer.apply_chat_template(
        chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    expected = {"model": folder, "text": tokenizer.decode(ids, skip_special_tokens=True)}
    expected |= {"content": expected["text"].strip(), "truncated": True}
    assert fresh.report("generate", "Hi", "--max-tokens", 4) == expected
    assert main(["generate", folder, "Hi", "--max-tokens", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected
    assert main(["generate", str(bert), "Hi"]) == 2
