import json
import shutil
import subprocess
import sys
import zipfile
from functools import partial

import pytest
import yaml

from headrace.cli.init.hardware import Machine
from headrace.cli.main import main
from tests import tiny
from tests.plugins.documents import pages
from tests.plugins.music.data import midi, track
from tests.plugins.retrieval.data import pairs
from tests.plugins.rollouts.data import quiz
from tests.support import chat, jsonl, real, sums

FAQ = "Question;Answer;Id\n" + "".join(f"Why {n}?;Because.;{n}\n" for n in range(20))


@pytest.fixture
def init(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)

    def run(*arguments, model=project.model, code=0):
        flags = "--model", model, "--store", project.store, "--workers", 1, "--json"
        assert main(["init", *map(str, (*arguments, *flags))]) == code, capsys.readouterr().err
        printed = capsys.readouterr()
        if code:
            return printed.err
        report = json.loads(printed.out)
        with open(report["job"]) as job:
            assert yaml.safe_load(job) == report["keys"]
        return report

    return run


def test_an_untidy_folder_gives_a_short_job(project, init):
    project.write("export/faq.csv", FAQ.encode("utf-16"))
    project.write("export/notes.txt", "".join(f"Paragraph {n}. {'More. ' * 20}\n\n" for n in range(400)))
    project.write("export/prices.csv", "sku,price\n1,2\n")
    for number in range(3):
        project.write(f"export/chats/{number}.jsonl", sums(10, 10 * number))
    report = init("export")
    assert report["keys"]["sources"] == [
        "export/chats/*.jsonl",
        {"path": "export/faq.csv", "fields": {"prompt": "Question", "completion": "Answer"}},
        {"path": "export/notes.txt", "kind": "text", "split_by": "paragraph"},
    ]
    assert report["remarks"] == [
        "Left out: export/prices.csv: its layout is unknown: the record has 'sku', 'price'.",
        "export/faq.csv: `fields` is a guess, and does not name 'Id'.",
    ]
    assert project.prepare()["records"] == report["records"]
    assert report["records"]["read"] == 450
    assert "job.yaml exists" in init("export", code=2)


def test_test_files_are_scored_also_in_an_archive_and_from_another_folder(project, init):
    with zipfile.ZipFile(project.folder / "set.zip", "w") as archive:
        archive.writestr("set/train.jsonl", jsonl(sums(20)))
        archive.writestr("set/test.jsonl", jsonl(sums(5, 20)))
    report = init("set.zip", "--out", "jobs/a.yaml")
    assert report["keys"]["sources"][0] == {"path": "../set.zip", "include": "set/test.jsonl", "role": "eval"}
    assert (report["records"]["kept"], report["records"]["held_out"]) == (20, 5)


def test_each_kind_knows_its_own_and_a_mix_asks(project, init, bert, t5):
    project.write("data/pairs.jsonl", pairs(20, 1))
    project.write("data/scored.jsonl", quiz(10))
    project.write("tunes/a.mid", midi(track("melody", 60)))
    project.write("faq.csv", FAQ)
    assert "Choose with --kind" in init("data", code=2)
    for number, (path, flags, model, kind) in enumerate(
        [
            ("data/pairs.jsonl", [], bert, "retrieval"),
            ("data", ["--kind", "retrieval"], bert, "retrieval"),
            ("faq.csv", ["--kind", "retrieval"], bert, "retrieval"),
            ("data/scored.jsonl", [], project.model, "rollouts"),
            ("tunes", [], t5, "music"),
        ]
    ):
        assert init(path, "--out", f"{number}.yaml", *flags, model=model)["keys"]["kind"] == kind


def test_seq_len_holds_the_longest_or_says_that_the_context_cannot(project, init):
    project.write("data.jsonl", [*sums(20), chat("mill " * 2500, "Yes.")])
    assert init("data.jsonl")["keys"]["seq_len"] == 4096
    short = tiny.save_model(project.folder / "short", max_position_embeddings=1024)
    report = init("data.jsonl", "--out", "short.yaml", model=short)
    assert report["keys"]["seq_len"] == 1024
    assert "context of 1,024 tokens is too short for 1 of 21 samples" in report["remarks"][0]


def test_a_job_that_fails_on_its_data_is_written_with_the_cause(project, init):
    project.write("data.jsonl", jsonl(sums(20)) + "{oops\n" * 6)
    assert "needs an edit before it works: data.jsonl: 6 of 26 records are invalid" in init(
        "data.jsonl", code=2
    )
    assert project.prepare("--set", "max_invalid=0.5")["records"]["read"] == 26


DATASETS = {
    "chat": "foundry-gsm8k-chat foundry-retail-agent gsm8k llamafactory-demos "
    "llamafactory-mllm-demo openai-cookbook",
    "text": "c4-sample gutenberg wikipedia-demo wikitext-2",
    "retrieval": "flagembedding-examples scifact",
}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, names in DATASETS.items() for name in names.split()]
)
def test_real_data_prepares_from_the_job_that_init_writes(project, init, bert, request, kind, name):
    model = (
        request.getfixturevalue("vision")
        if "mllm" in name
        else bert
        if kind == "retrieval"
        else project.model
    )
    report = init(real(f"{kind}/{name}"), model=model)
    assert report["keys"]["kind"] == kind
    assert not any(remark.startswith("Left out") for remark in report["remarks"])
    records = project.prepare()["records"]
    unusable = sum(records["dropped"].get(reason, 0) for reason in ("duplicate", "undesirable answer"))
    assert records["kept"] + records["held_out"] >= 0.9 * (records["read"] - unusable)


def test_help_and_an_error_in_the_job_import_nothing_heavy(project):
    project.job(sums(1), sorces=1)
    program = "import sys\nfrom headrace.cli.main import main\nprint(main(sys.argv[1:]), *sys.modules)"
    code, *modules = subprocess.check_output(
        [sys.executable, "-c", program, "run", project.file], text=True
    ).split()
    assert code == "2"
    assert not {"torch", "transformers", "prefect", "mpire", "huggingface_hub"} & set(modules)


def test_a_link_keeps_its_name_and_a_shared_folder_names_no_split(project, init):
    project.write("dev/data/train.jsonl", sums(20))
    (project.folder / "dev/data/faq.csv").symlink_to(project.write("blob", FAQ))
    report = init("dev/data/train.jsonl", "dev/data/faq.csv")
    assert report["keys"]["sources"][1] == {
        "path": "dev/data/faq.csv",
        "fields": {"prompt": "Question", "completion": "Answer"},
    }
    assert "no file has a layout of that kind" in init("dev", "--kind", "text", "--out", "b.yaml", code=2)


@pytest.mark.parametrize(
    ("count", "holdout", "gate"),
    [
        (4000, None, {"metric": "loss", "significant": True}),
        (700, 0.1, {"metric": "loss", "significant": True}),
        (100, 0.2, {"metric": "loss", "significant": True}),
        (25, 0.2, {"metric": "loss"}),
    ],
)
def test_a_job_gets_a_gate_and_holds_out_enough_for_it(project, init, count, holdout, gate):
    project.write("chats.jsonl", [chat(f"About case {n}?", f"Yes, {n} it is.") for n in range(count)])
    report = init("chats.jsonl")
    assert (report["keys"].get("holdout"), report["keys"]["gate"]) == (holdout, gate)
    assert any("needs 10" in remark for remark in report["remarks"]) == ("significant" not in gate)


@pytest.mark.parametrize(
    ("name", "header", "labels", "fields"),
    [
        ("a.csv", ("text", "label"), ("0", "1"), ("text", "label")),
        ("a.csv", ("Intent", "Customer Message"), ("card", "card"), ("Customer Message", "Intent")),
        ("a.csv", ("utterance", "team"), ("sales", "support"), ("utterance", "team")),
        ("a.jsonl", ("review", "label"), (False, True), ("review", "label")),
    ],
)
def test_a_classification_table_is_trained_on_its_labels(project, init, name, header, labels, fields):
    rows = [{fields[0]: f"What about case {n}?", fields[1]: labels[n // 30]} for n in range(60)]
    lines = [header, *([row[key] for key in header] for row in rows)]
    project.write(name, rows if name.endswith("jsonl") else "".join(",".join(line) + "\n" for line in lines))
    report = init(name)
    assert report["keys"]["sources"][0]["fields"] == {"prompt": fields[0], "completion": fields[1]}
    assert (report["keys"]["scorers"], report["keys"]["gate"]["metric"]) == (["exact_match"], "exact_match")
    assert report["records"]["dropped"] == {}
    assert "classification table" in report["remarks"][0]


def test_documents_with_a_category_or_a_source_stay_text(project, init):
    project.write("a.jsonl", [{"text": f"{n} " + "Long words. " * 300, "category": "news"} for n in range(9)])
    project.write("b.jsonl", [{"text": f"Short text {n}.", "source": "web"} for n in range(9)])
    assert init("a.jsonl", "b.jsonl")["keys"]["kind"] == "text"


@pytest.mark.parametrize(
    ("reply", "scorers", "metric"),
    [
        ('{{"n": {n}}}', ["json"], "json/fields"),
        ("Add them up.\n#### {n}", ["number"], "number"),
        ("It is about {n} things.", None, "loss"),
    ],
)
def test_the_scorers_follow_the_replies(project, init, reply, scorers, metric):
    project.write("a.jsonl", [chat(f"Case {n}?", reply.format(n=n)) for n in range(60)])
    keys = init("a.jsonl")["keys"]
    assert (keys.get("scorers"), keys["gate"]["metric"]) == (scorers, metric)


def test_a_few_hundred_short_chats_get_many_steps_and_the_reasons(fresh, init, capsys):
    fresh.write("data.jsonl", sums(401))
    result = init("data.jsonl", model=fresh.model)
    assert {"train.epochs", "train.rows_per_step", "train.lr", "train.lora"} <= result["reasons"].keys()
    assert result["estimated_seconds"] > 0
    report = fresh.report("run")
    assert report["steps"] >= 50
    assert f"{report['steps']} steps" in result["reasons"]["train.rows_per_step"]


def test_a_model_too_large_for_the_machine_gets_lora_and_a_larger_one_a_lower_rate(
    project, init, monkeypatch
):
    project.write("data.jsonl", sums(40))
    large = shutil.copytree(project.model, project.folder / "large")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 40}
    (large / "config.json").write_text(json.dumps(json.loads((large / "config.json").read_text()) | sizes))
    trains = []
    for number, (model, gigabytes) in enumerate([(project.model, 16), (large, 16), (large, 80)]):
        monkeypatch.setattr(
            Machine, "measure", partial(Machine, "GPU", "cuda", gigabytes << 30, "bf16", 1e14)
        )
        trains.append(init("data.jsonl", "--out", f"{number}.yaml", model=model)["keys"]["train"])
    assert [(train.get("lora"), train.get("lr")) for train in trains] == [
        (None, 1e-4),
        ({}, None),
        (None, 1e-5),
    ]


def test_data_that_is_not_tried_whole_gets_one_epoch_and_no_duration(fresh, init, monkeypatch):
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 500)
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 500)
    fresh.write("data.jsonl", sums(400))
    result = init("data.jsonl")
    assert (result["keys"]["train"]["epochs"], result["estimated_seconds"]) == (1, None)


@pytest.mark.parametrize(
    ("name", "header", "row", "remark"),
    [
        ("a.jsonl", "", '{{"text": "Case {n}.", "labels": ["a", "b"]}}', "and not 'labels'"),
        ("a.csv", "id,body,priority,team\n", "{n},Case {n}.,low,sales", "not 'priority', 'team'"),
        ("a.csv", "", "About case {n},card", "Add a header"),
        ("a.csv", "text,label\nOne more,CARD\n", "About case {n},card", "letter case"),
    ],
)
def test_labels_that_may_go_wrong_are_pointed_out(project, init, name, header, row, remark):
    project.write(name, header + "".join(row.format(n=n) + "\n" for n in range(20)))
    assert remark in init(name)["remarks"][0]


@pytest.mark.parametrize("kind", ["retrieval", "reranking"])
def test_a_folder_of_documents_and_its_questions_give_a_search_job(project, init, bert, kind):
    pages.folder(project).file.unlink()
    project.write("manuals/kettle.pdf", pages.pdf())
    keys = init("manuals", "questions.csv", *["--kind", kind] * (kind == "reranking"), model=bert)["keys"]
    assert (keys["kind"], keys["gate"], keys["train"]["epochs"]) == (
        kind,
        {"metric": "ndcg@10", "significant": True},
        1,
    )
    assert keys["train"].get("whiten", False) == (kind == "retrieval")
    assert keys["sources"] == [
        {"path": "manuals", "use": "documents"},
        {"path": "questions.csv", "role": "eval", "fields": {"query": "Question", "document": "Page"}},
    ]


def test_questions_that_quote_are_found_within_the_folder(project, init, bert):
    pages.folder(project, 6).file.unlink()
    rows = (f"{n};Wohin damit {n}?;back to depot{n} in its own box\n" for n in range(4))
    project.write("manuals/faq.csv", "Nr;Frage;Antwort\n" + "".join(rows))
    report = init("manuals", model=bert)
    fields = {"query": "Frage", "answer": "Antwort"}
    assert report["keys"]["sources"][1] == {"path": "manuals/faq.csv", "role": "eval", "fields": fields}
    assert "Only 4 independent records" in " ".join(report["remarks"])


def test_documents_are_text_if_that_is_asked_for_or_chats_lie_beside_them(project, init, bert):
    project.write("docs/a.html", pages.html())
    project.write("chats.jsonl", sums(20))
    source = {"path": "docs", "use": "documents"}
    assert init("docs", "--kind", "text")["keys"]["sources"] == [source]
    assert init("docs", "chats.jsonl", "-o", "b.yaml")["keys"]["sources"] == [
        source | {"kind": "text"},
        "chats.jsonl",
    ]
    alone = init("docs", "-o", "c.yaml", model=bert)
    assert (alone["keys"]["kind"], "a table of questions" in alone["remarks"][0]) == ("retrieval", True)


def test_a_datasheet_among_chats_is_not_trained_on(project, init):
    project.write("d/datasheet.html", pages.html())
    project.write("d/chats.jsonl", sums(20))
    report = init("d")
    assert (report["keys"]["sources"], "its few documents" in report["remarks"][0]) == (["d"], True)
