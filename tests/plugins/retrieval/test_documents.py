"""From a folder of documents and some questions to a trained and searchable model."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.plugin import Drop, Notes
from headrace.plugins.retrieval.documents.matching import DocumentIndex
from headrace.plugins.retrieval.documents.writer import parse_questions
from headrace.plugins.retrieval.records import Question
from tests import tiny
from tests.chat_server import ChatServer
from tests.erasure.traces import holders
from tests.plugins.documents import pages
from tests.plugins.retrieval.data import batches, candidates
from tests.support import Project

FILTER = """
from headrace.plugin import Drop, Filter

class NoDepot4(Filter):
    def filter(self, record):
        if "depot4" in str(record):
            raise Drop("depot4")
        return record
"""


@pytest.fixture
def job(tmp_path, bert):
    return pages.folder(Project(tmp_path, tmp_path / "store", bert, "retrieval"))


def queries(metrics):
    return [json.loads(line) for line in Path(metrics["files"], "queries.jsonl").read_text().splitlines()]


def test_questions_are_scored_against_every_document_beside_bm25(job, page):
    job.write("questions.csv", (job.folder / "questions.csv").read_text().replace("Where", "<b>Where"))
    report = job.report("run")
    before, after = report["metrics"]["before"], report["metrics"]["after"]
    assert (after["queries"], after["documents"], after["truncated_passages"]) == (12, 24, 0)
    assert after["baselines"]["bm25"]["ndcg@10"] == 1  # each question has a word that only its page has
    assert "Only 12 queries are scored. One query can move a score by 0.08" in after["caveat"]
    ranked = [line.split()[2] for line in Path(after["files"], "run-2.trec").read_text().splitlines()]
    assert sorted(ranked[:24]) == sorted(f"{'ab'[n % 2]}/page{n}.md" for n in range(24))

    changes = {
        new["text"]: new["ndcg@10"] - old["ndcg@10"]
        for old, new in zip(queries(before), queries(after), strict=True)
    }
    page.goto(Path(report["report"]).as_uri())
    printed = job.cli("run").out
    for title, sign in (("Gained", 1), ("Lost", -1)):
        most = max(changes, key=lambda text: sign * changes[text])
        assert most in page.locator(f"h3:has-text('{title} most') + div td").first.inner_text()
        assert most in printed.partition(f"{title} most")[2].splitlines()[2]
    assert re.search(r"BM25 +Before +After.*\n.*\n ndcg@10 +1\.0000", printed)
    assert page.locator("th:text('BM25')").count() == 3
    assert after["caveat"] in printed
    assert after["caveat"] in page.inner_text("body")


def test_editing_a_document_rebuilds_only_that_one(job):
    job.prepare()
    job.write("manuals/b/page3.md", pages.manual(3) + "\nOne more sentence.\n")
    status = job.report("status")["sources"]["manuals/"]
    assert (status["would_build"], status["files"]) == ({"parse": 1}, {"manuals/b/page3.md": "changed"})
    assert job.prepare()["parts"] == {"built": 2, "reused": 23}  # the questions are matched again
    job.report("run")
    assert job.report("status")["training"] == "nothing"
    assert job.report("status", "--set", "passage_len=32")["training"] == "start"


def test_pairs_come_from_headings_and_crops_and_neighbours_are_no_negatives(job):
    samples = [each for each in job.inspect() if each["record"] == "manuals/a/page0.md"]
    assert {each["query_origin"] for each in samples} == {"heading", "crop"}
    crops = [each for each in job.inspect() if each.get("query_origin") == "crop"]
    kept = [
        each["query"].removeprefix("[CLS]").removesuffix("[SEP]") in each["positives"][0] for each in crops
    ]
    assert sum(kept) < len(kept)
    assert max(len(each) for batch in batches(job) for each in candidates(batch).values()) == 4
    assert "more than the 64 tokens" in pages.folder(job, seq_len=64, passage_len=100).refusal()


def test_without_questions_whole_documents_are_held_out_and_the_result_says_so(job):
    pages.folder(job, sources=[{"path": "manuals", "use": "documents"}], holdout=0.3)
    splits = {(each["record"], each["split"]) for each in job.inspect()}
    assert len(splits) == 24
    metrics = job.report("evaluate")["metrics"]
    held_out = {record.removeprefix("manuals/") for record, split in splits if split == "held_out"}
    own = [line["relevant"] for line in queries(metrics) if re.fullmatch(r"The \w+ \w+ guide", line["text"])]
    assert {name for (name,) in own} == held_out
    assert (metrics["documents"], "made from held-out documents" in metrics["caveat"]) == (24, True)


def test_a_question_may_quote_its_answer_and_one_that_matches_nothing_is_reported(job):
    rows = [
        {"query": "Where to?", "answer": "goes back to DEPOT3, in its own box"},
        {"query": "Who pays?", "pos": "to depot4 in its own box. We pay for the postage"},
        {"query": "Both?", "document": ["page1.md", "page2.md"]},
        {"query": "Lost?", "document": "a/page40.md"},
        {"query": "Vague?", "answer": "We pay for the postage"},
    ]
    job.write("q.jsonl", rows)
    job.job(sources=[{"path": "manuals", "use": "documents"}, {"path": "q.jsonl", "role": "eval"}])
    assert "q.jsonl:4: No document is at 'a/page40.md'. Did you mean" in job.cli("prepare").err
    assert [(drop["record"], drop["detail"][:17]) for drop in job.drops()] == [
        ("q.jsonl:4", "No document is at"),
        ("q.jsonl:5", "24 documents have"),
    ]
    metrics = job.report("evaluate")["metrics"]
    assert [line["relevant"] for line in queries(metrics)] == [
        ["b/page3.md"],
        ["a/page4.md"],
        ["b/page1.md", "a/page2.md"],
    ]
    assert "use: documents" in job.job(sources=["q.jsonl"], max_invalid=0).refusal()


def test_training_questions_get_the_passage_that_fits_them(job):
    job.write("t.jsonl", [{"query": "Who pays for the postage?", "document": "page5"}])
    corpus = {"path": "manuals", "use": "documents", "pairs": {"headings": False, "crops": 0}}
    job.job(sources=[corpus, "t.jsonl"], mine={"ranks": [0, 50], "count": 50}, train={"steps": 1})
    assert job.report("run")["records"]["dropped"] == {"document that is only searched": 24}
    (sample,) = job.inspect()
    assert "depot5" in sample["positives"][0]
    assert sample["negatives"]
    assert not any("part5 " in text or "depot5 " in text for text in sample["negatives"])


PATHS = ["a/index.md", "b/index.md", "index.md", "a/My Page.pdf", "a/x/y.md", "b/x/y.md"]
INDEX = DocumentIndex(
    [(path, f"How to read part {n} > Here\nText") for n, path in enumerate(PATHS)], ["docs/"]
)


@pytest.mark.parametrize(
    "spelling",
    [
        "a/My Page.pdf",
        " ./A\\my page.PDF",
        "my page",
        "how to read part 3",
        "/srv/docs/a/My Page.pdf",
        "https://h/a/My%20Page.html#top",
    ],
)
def test_a_path_may_be_spelt_as_people_do(spelling):
    assert INDEX.find_path(spelling) == "a/My Page.pdf"


def test_a_path_that_fits_several_documents_or_another_folder_names_none():
    assert INDEX.find_path("./index.md") == "index.md"
    with pytest.raises(Drop, match="fits 2 documents"):
        INDEX.match(Question("q", ["x/y.md"], []), Notes())
    for other in ("c/index.md", "/old/index.md", "https://h/billing/index.html", "v1/a/index.md"):
        with pytest.raises(LookupError, match="No document"):
            INDEX.find_path(other)


def test_folders_of_one_name_stay_apart_and_filters_come_before_the_corpus(job):
    for n in range(6):
        job.write(f"v{n % 2}/docs/p{n // 2}.md", pages.manual(n))
    job.write("q.jsonl", [{"query": "Where?", "document": "v1/docs/p0.md"}])
    job.write("own.py", FILTER)
    folders = [{"path": f"v{n}/docs", "use": "documents"} for n in (0, 1)]
    job.job(sources=[*folders, {"path": "q.jsonl", "role": "eval"}], filters=["own:NoDepot4"])
    assert job.prepare()["records"] == {"read": 7, "kept": 5, "held_out": 1, "dropped": {"depot4": 1}}
    assert job.report("evaluate")["metrics"]["documents"] == 5


def test_a_server_writes_questions_once_and_those_that_miss_their_passage_are_dropped(job):
    def answer(request):
        word = re.search(r"(part|depot)\d+", request["messages"][0]["content"])[0]
        return f"<think>Is it fine?</think>Here:\n1. What is {word}?\n- **Why** is the sky blue?"

    with ChatServer() as server:
        server.answer = answer
        writer = {"url": server.url, "found_within": 1}
        notes = pages.folder(job, pairs={"crops": 0, "headings": False, "questions": writer}).prepare()[
            "notes"
        ]
        written = [each for each in job.inspect() if each["split"] == "train"]
        assert {each["query_origin"] for each in written} == {"model-written"}
        # BM25 finds nothing for the second question, and the embedder one passage for all its copies.
        assert (len(written), notes["model-written questions that do not find their passage, dropped"]) == (
            49,
            47,
        )
        job.write("manuals/a/page0.md", pages.manual(0).replace("postage", "stamps"))
        job.prepare()
        assert len(server.requests) == 49
        server.answer = lambda _: "No."
        assert (
            "wrote no line with a question"
            in pages.folder(job, pairs={"questions": writer | {"count": 3}}).refusal()
        )


def test_a_local_model_writes_questions_once(job, small, monkeypatch):
    from headrace.causal.decoding import Continuation
    from headrace.plugins.language.generate_command import TextGenerator

    original, prompts = TextGenerator.continue_texts, []

    def write(self, texts):
        """A random model asks nothing, so its replies are replaced."""
        prompts.extend(texts)
        asked = (f"What is {re.search(r'(part|depot)[0-9]+', text)[0]}?" for text in texts)
        replies = zip(original(self, texts), asked, strict=True)
        return [Continuation(each.index, self.tokenizer.encode(text), False) for each, text in replies]

    monkeypatch.setattr(TextGenerator, "continue_texts", write)
    pairs = {"questions": {"model": small, "max_tokens": 2}}
    assert pages.folder(job, pairs=pairs).prepare()["notes"]["pairs with a model-written query"] == 48
    pages.folder(job, 25, pairs=pairs).prepare()
    assert (len(prompts), prompts[0].endswith("<|im_start|>assistant\n")) == (50, True)


@settings(max_examples=100, derandomize=True)
@given(
    st.lists(
        st.sampled_from(["1. ", "- ", "Q2: ", "Why is it so", "?", "\n", '"', "<think>", "</think>", "2024"])
    )
)
def test_each_parsed_question_is_one_line_of_the_reply(pieces):
    for question in parse_questions("".join(pieces)):
        assert question.endswith("?")
        assert any(question in " ".join(line.split()) for line in "".join(pieces).splitlines())
        assert not question.startswith(("1. ", "- ", "Q2"))


def test_search_shows_what_evaluation_ranks_first_under_both_models(job):
    question = "Where does a broken one go to reach depot3?"
    assert "no current model yet" in job.cli("search", question).out
    metrics = job.report("run", "--set", "gate=false")["metrics"]
    result = job.report("search", question, "--top", 3)
    for model, phase in (("base", "before"), ("current", "after")):
        first, *others = result[model]["passages"]
        assert (first["document"], len(others)) == (queries(metrics[phase])[3]["first"], 2)
        line = (
            (job.folder / "manuals" / first["document"]).read_text().splitlines()[int(first["place"][5:]) - 1]
        )
        assert first["text"].endswith(f"\n{line}")
    assert f"  1. {first['document']}, {first['place']}" in job.cli("search", question).out
    assert "needs a retrieval or reranking job" in job.job(kind="text", sources=["manuals"]).refusal(
        "search", "a"
    )


def test_redaction_and_erasure_reach_passages_and_reports(job):
    job.write(
        "manuals/c.md", pages.manual(30) + "\nWrite to jane@example.com about the zebra crossing plan.\n"
    )
    pages.folder(job, filters=["redact"], gate=False).report("run")
    assert not holders("jane@example.com", job.store, tokenizer=tiny._word_pieces())
    assert holders("the zebra crossing plan", job.store, tokenizer=tiny._word_pieces())
    erased = job.report("erase", "--match", "zebra crossing", "--match", "reach depot3?", "--yes")
    assert sorted(each["record"] for each in erased["records"]) == ["manuals/c.md", "questions.csv:5"]
    assert (len(erased["runs"]), erased["remaining"]) == (1, [])
    assert job.report("run")["metrics"]["after"]["documents"] == 24
    assert not holders("the zebra crossing plan", job.store, tokenizer=tiny._word_pieces())


def test_a_night_replays_and_looks_for_suspects_among_the_documents(job):
    train = {"start_from": "current", "replay": 1, "lr": 0.01}
    pages.folder(job, train=train, gate=False).report("run")
    night = pages.folder(job, 27, train=train, gate=False).report("run")["training"]
    assert (night["new_records"], night["replayed_records"]) == (3, 3)
    assert job.report("suspects")["scored"] == 3
