"""The jobs and commands that the docs and examples show."""

import io
import json
import re
import shlex
import shutil
import subprocess
import zipfile
from pathlib import Path

import jsonschema
import pytest
import yaml
from PIL import Image

from headrace.cli.app import parse
from headrace.cli.main import main
from headrace.cli.schema import reference
from headrace.cli.schema.keys import iter_key_groups
from headrace.job.file import load_job
from tests.plugins.documents import pages as documents
from tests.plugins.music.data import midi, track, tunes
from tests.plugins.preference.data import pairs
from tests.support import ROOT, SMOL, chat, sums

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "examples/README.md"]
TUTORIAL = ROOT / "docs/tutorial.md"
TOPICS = [page for page in PAGES if page != TUTORIAL]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*/*.yaml")) if path.parent.name != "plugin"]
SCHEMA = json.loads((ROOT / "docs/job.schema.json").read_text())
QUICK = ["--direct", "--workers", "1", "--set", "train.steps=2", "--set", "seq_len=128"]
NEED_A_SERVICE = ("export-a-model", "scale-out", "train-from-mongodb")
RUN_THEIR_FIRST_JOB = (
    "fine-tune-on-chats-and-text",
    "train-a-music-model",
    "train-a-reranker",
    "train-an-embedder",
    "train-on-preferences",
    "train-on-rollouts",
)
EARLIER_RUNS = {"free-disk-space": 1, "read-the-history": 1, "ship-only-better-models": 2}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("headrace ")]


def name(path):
    return str(path.relative_to(ROOT))


@pytest.fixture
def models(small, bert, cross_encoder, t5, request):
    """A folder of that name comes before the hub, so tiny models stand in for those that the docs name."""

    def link(folder, text):
        tiny = {SMOL: small, "Qwen/Qwen2.5-0.5B-Instruct": small, "google-t5/t5-small": t5}
        tiny |= {"Qwen/Qwen3-8B": small, "sentence-transformers/all-MiniLM-L6-v2": bert}
        tiny["cross-encoder/ms-marco-MiniLM-L6-v2"] = cross_encoder
        if "SmolVLM" in text:
            tiny["HuggingFaceTB/SmolVLM-256M-Instruct"] = request.getfixturevalue("vision")
        for model, path in tiny.items():
            (folder / model).parent.mkdir(exist_ok=True)
            (folder / model).symlink_to(path)

    return link


@pytest.fixture
def home(fresh, monkeypatch):
    """The files that the docs name."""
    monkeypatch.chdir(fresh.folder)
    documents.folder(fresh).file.unlink()
    fresh.write("tickets/a.jsonl", sums(60))
    fresh.write("benchmark.jsonl", sums(1))
    fresh.write("tickets-test.jsonl", sums(5, 100))
    fresh.write("general.jsonl", sums(5, 200))
    fresh.write("threads.jsonl", [each | {"customer": {"id": n // 2}} for n, each in enumerate(sums(20))])
    fresh.write("feedback.jsonl", [each | {"id": 1, "thumbs": "up", "rating": 5} for each in sums(20)])
    fresh.write("faq.csv", "question,answer\n" + "".join(f"Why reset {n}?,Reset {n}.\n" for n in range(20)))
    fresh.write("preferences.jsonl", pairs(40))
    fresh.write("problems.jsonl", [{"prompt": f"What is {n} + {n}?", "answer": 2 * n} for n in range(20)])
    fresh.write("notes.txt", "".join(f"Note {n}.\n\n" for n in range(20)))
    fresh.write("pairs.txt", "".join(f"Why {n}?|Because.\n" for n in range(20)))
    scored = [
        {"traj": each["messages"], "task_id": n // 2, "reward": n % 2} for n, each in enumerate(sums(20))
    ]
    fresh.write("trajectories.json", json.dumps(scored))
    fresh.write(
        "photos/chats.json", json.dumps([chat(f"<image>{n}?", "Red.", images=["a.png"]) for n in range(9)])
    )
    Image.new("RGB", (8, 8), "red").save(fresh.folder / "photos/a.png")
    fresh.write("chords.mid", midi(track("chords", 48)))
    fresh.write("tunes/a.mid", midi(track("melody", 67), track("chords", 48)))
    fresh.write("tunes.jsonl", tunes(2))
    return fresh


@pytest.mark.parametrize("page", [page for page in TOPICS if blocks(page, "yaml")], ids=name)
def test_the_jobs_of_a_page_prepare(page, home, models, site):
    models(home.folder, page.read_text())
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as manuals:
        for number in range(5):
            manuals.writestr(f"{number}.txt", f"Manual {number}.")
    url = site.add("/manuals.zip", archive.getvalue())
    for code in blocks(page, "python"):
        home.write(code.partition("\n")[0].removeprefix("# "), code)
    for block in blocks(page, "yaml"):
        keys = yaml.safe_load(block.replace("https://example.org/manuals.zip", url))
        home.job(**{"sources": ["tickets"]} | keys)
        jsonschema.validate(yaml.safe_load(home.file.read_text()), SCHEMA)
        if "mongodb" in block:  # tests/plugins/mongo reads from a real server
            assert load_job(home.file).sources
        else:
            assert home.prepare()["samples"]


@pytest.mark.parametrize("page", list(filter(commands, TOPICS)), ids=name)
def test_the_commands_of_a_page_run(page, home, models, capsys):
    """Those that need a server or a cluster are only parsed here. The tests of those parts run them."""
    models(home.folder, "")
    if page.stem in RUN_THEIR_FIRST_JOB:
        home.file.write_text(blocks(page, "yaml")[0])
    elif commands(page)[0][0] != "init":
        home.job(sources=["tickets/*.jsonl"])
    for seed in range(EARLIER_RUNS.get(page.stem, 0)):
        assert main(["run", "job.yaml", "--set", f"seed={seed}", *QUICK]) == 0
        capsys.readouterr()
    for command in commands(page):
        verb = parse(command).function.__name__
        if (
            verb not in ("serve", "deploy", "join", *["search"] * (page.name == "README.md"))
            and page.stem not in NEED_A_SERVICE
        ):
            flags = {"init": ["--workers", "1"], "generate": ["--max-tokens", "40"]}.get(verb, QUICK)
            flags = [*flags, "--set", "export=[{use: copy, path: served}]"] if verb == "export" else flags
            assert main([*command, *flags]) == 0, capsys.readouterr().err
            assert capsys.readouterr().out


def test_the_tutorial_gives_the_counts_that_it_shows(tmp_path, smol, monkeypatch, capsys):
    """A tiny model with the real tokenizer stands in, so the data's figures hold and the losses do not."""
    shutil.copytree(ROOT / "examples/tutorial", tmp_path / "examples/tutorial")
    (tmp_path / "faq-bot" / SMOL).parent.mkdir(parents=True)
    (tmp_path / "faq-bot" / SMOL).symlink_to(smol)
    monkeypatch.chdir(tmp_path)
    printed, compared = "", 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if language == "yaml":
            Path("job.yaml").write_text(block)
        elif language == "text":
            for line in re.findall(r"^(?:Of \d+ records| data  |data: |  new: |⟦).*", block, re.MULTILINE):
                assert line.strip() in printed
                compared += 1
        else:
            printed = "".join(follow(shlex.split(line), monkeypatch, capsys) for line in block.splitlines())
    assert compared == 5
    assert load_job("job.yaml").schedule.cron


def follow(command, monkeypatch, capsys):
    """Runs one line of the tutorial, and returns what it prints."""
    match command:
        case ["cd", folder]:
            monkeypatch.chdir(folder)
        case ["headrace", "serve", *_]:
            assert parse(command[1:]).function.__name__ == "serve"
        case ["headrace", verb, *arguments]:
            flags = {"run": QUICK[:3], "generate": ["--max-tokens", "4"]}.get(verb, QUICK[1:3])
            if verb == "run":  # so that a tiny model passes the gate, in little time
                flags += ["--set", "train.epochs=1", "--set", "gate.margin=-100"]
            assert main([verb, *arguments, *flags]) == 0, capsys.readouterr().err
        case _:
            subprocess.run(command, check=True)
    return capsys.readouterr().out


@pytest.mark.parametrize("example", EXAMPLES, ids=name)
def test_an_example_is_a_job_and_runs_if_its_data_is_bundled(example, tmp_path, models, capsys):
    jsonschema.validate(yaml.safe_load(example.read_text()), SCHEMA)
    job = load_job(example)
    assert example.parent.name in (ROOT / "examples/README.md").read_text()
    if not any("://" in source.path for source in job.sources):
        ignored = shutil.ignore_patterns(".*")
        copy = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=ignored) / example.parent.name
        models(copy, "")
        assert main(["run", str(copy / example.name), "--json", *QUICK[:-2]]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["records"]["held_out"]
        assert Path(report["report"]).exists()


@pytest.mark.parametrize(
    "keys", [{"sorces": []}, {"train": {"step": 3}}, {"sources": [{"role": "eval"}]}, {"dedup": 1}]
)
def test_the_schema_refuses_what_headrace_does(keys):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"kind": "chat", "model": "m", "sources": ["a"]} | keys, SCHEMA)


def test_the_reference_is_current_and_describes_every_key():
    assert list(iter_key_groups())
    for file, content in reference.render_pages().items():
        assert (ROOT / "docs" / file).read_text() == content, "Run `make docs`."
        assert "|  |\n" not in content


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
