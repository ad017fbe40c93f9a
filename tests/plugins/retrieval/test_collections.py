import gzip
import json
import math
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.plugin import Invalid
from headrace.plugins.retrieval import tables
from headrace.plugins.retrieval.join import DuplicateIdError, join
from tests.plugins.retrieval.data import WORDS, beir
from tests.plugins.sources.test_finding import zipped
from tests.support import jsonl, real

HEADER = "query-id\tcorpus-id\tscore\n"
DOCUMENTS = {"007": "bond", "7": "seven", "a": "apple", "b": "river"}
QUERIES = {"1": "spy", "2": "number"}
EXPECTED = [("spy", ["bond"], []), ("number", ["seven"], [])]


def joined(job):
    def plain(text):
        return text.removeprefix("[CLS] ").removesuffix(" [SEP]")

    return [
        (plain(each["query"]), *(list(map(plain, each[name])) for name in ("positives", "negatives")))
        for each in job.inspect()
    ]


def test_ids_that_are_equal_as_numbers_stay_distinct(search):
    assert joined(beir(search, DOCUMENTS, QUERIES, train=HEADER + "1\t007\t1\n2\t7\t1\n")) == EXPECTED


def test_an_id_that_is_a_json_number_joins_as_a_string(search):
    assert (
        joined(
            beir(search, {"007": "bond", 7: "seven"}, {1: "spy", 2.0: "number"}, train="1\t007\t1\n2\t7\t1")
        )
        == EXPECTED
    )


@pytest.mark.parametrize(
    "qrels",
    [
        "1\t007\t1\n2\t7\t1\n",
        "1\t007\t1.0\r\n\r\n2\t7\t2.0",
        "1\t007\t1.000e+00\n2\t7\t2E+00",
        "1 0 007 1\n2 Q0  7 1\n",
        "Score;Corpus ID;Query ID;note\n1;007;1;\n1;7;2;ok",
        "\ufeff" + HEADER + "1\t007\t1\n2\t7\t1",
    ],
)
def test_no_judgment_is_lost_to_the_form_of_the_qrels(search, qrels):
    assert joined(beir(search, DOCUMENTS, QUERIES, train=qrels)) == EXPECTED


def test_a_grade_below_min_grade_is_never_a_positive(search):
    beir(search, DOCUMENTS, QUERIES, train="1\t007\t2\n1\ta\t0\n1\tb\t-1\n1\t7\t1\n2\t7\t0\n")
    assert joined(search) == [("spy", ["bond", "seven"], ["apple", "river"])]
    assert search.prepare()["records"]["dropped"] == {"query without a relevant document": 1}
    assert joined(search.job(sources=["set"], min_grade=2)) == [
        ("spy", ["bond"], ["apple", "river", "seven"])
    ]


def test_bad_rows_are_counted_with_their_location_before_training(search):
    beir(
        search, DOCUMENTS, QUERIES, train="1\t007\t1\n1\tgone\t1\n9\t7\t1\n2\t7\thigh\n1\t007\t1\n1\t007\t0\n"
    )
    assert {drop["record"]: drop["reason"] for drop in search.drops()} == {
        "set/qrels/train.tsv:2": "judgment of a missing document",
        "set/qrels/train.tsv:3": "judgment of a missing query",
        "set/qrels/train.tsv:4": "malformed judgment",
        "set/qrels/train.tsv:5": "repeated judgment",
        "set/qrels/train.tsv:6": "judgment contradicts an earlier one",
        "set/queries.jsonl:2": "query without judgments in a used split",
    }


def test_a_judged_document_that_the_corpus_lacks_counts_as_not_retrieved(search):
    beir(search, DOCUMENTS, {"1": "bond"}, test="1\t007\t1\n1\tgone\t1\n")
    assert "in scoring it counts as not retrieved" in search.drops()[0]["detail"]
    metrics = search.report("evaluate")["metrics"]
    assert (metrics["recall@100"], metrics["ndcg@10"]) == (0.5, pytest.approx(1 / (1 + 1 / math.log2(3))))


def test_a_repeated_document_id_is_named(search):
    beir(search, DOCUMENTS, QUERIES, train="1\t007\t1\n")
    search.write(
        "set/corpus.jsonl",
        [{"_id": "007", "text": "a"}, {"_id": "x", "text": "b"}, {"_id": "007", "text": "c"}],
    )
    assert "corpus.jsonl:3: the document id '007' is already used at set/corpus.jsonl:1" in search.refusal()


def test_dev_is_scored_before_test_and_eval_split_chooses(search):
    def held_out(**keys):
        return [
            s["record"] for s in search.job(sources=["set"], **keys).inspect() if s["split"] == "held_out"
        ]

    beir(search, DOCUMENTS, QUERIES | {"3": "fruit"}, train="1\t007\t1", test="2\t7\t1")
    assert held_out() == ["set/queries.jsonl:2"]
    search.write("set/qrels/dev.tsv", "3\ta\t1")
    assert (held_out(), held_out(eval_split="test")) == (["set/queries.jsonl:3"], ["set/queries.jsonl:2"])
    assert "Did you mean 'test'?" in search.job(sources=["set"], eval_split="tests").refusal()


def test_a_trec_collection_has_tab_separated_texts(search):
    search.write("t/collection.tsv", "".join(f"{key}\t{text}\n" for key, text in DOCUMENTS.items()))
    search.write("t/topics.tsv", "1\tspy\n2\tnumber\n")
    search.write("t/judged.txt", "1 0 007 1\n2 0 7 1\n")
    assert joined(search.job(sources=[{"path": "t", "qrels": {"train": "judged.txt"}}])) == EXPECTED


def test_an_archive_behind_a_url_is_read_with_titles(search, site):
    members = {
        "v1/corpus.jsonl.gz": gzip.compress(jsonl([{"_id": "d", "title": "mill", "text": "wheel"}]).encode()),
        "v1/queries.jsonl": jsonl([{"_id": "q", "text": "water"}]),
        "v1/qrels/train.tsv": HEADER + "q\td\t1\n",
    }
    assert joined(search.job(sources=[site.add("/set.zip", zipped(members))])) == [
        ("water", ["mill wheel"], [])
    ]


def test_scifact_is_accounted_for(search):
    report = search.job(sources=[real("retrieval/scifact")], seq_len=256).prepare()
    assert report["records"] == {"read": 1109, "kept": 809, "held_out": 300, "dropped": {}}
    assert (report["notes"]["train judgments joined"], report["notes"]["documents in the corpus"]) == (
        919,
        5183,
    )


def test_metrics_equal_a_plain_computation_and_say_what_training_saw(search):
    from sentence_transformers import SentenceTransformer

    documents = {
        f"d{n}": f"{WORDS[n % 14]} {WORDS[n // 14]}" + " and more" * (n % 4 == 0) * 9 for n in range(40)
    }
    queries = {f"q{n}": f"{WORDS[n]} {WORDS[n % 3]}" for n in range(8)} | {"twin": f"{WORDS[0]} {WORDS[0]}"}
    judged = {f"q{n}": {f"d{n}": 1, f"d{n + 20}": 2} for n in range(8)}
    test = "".join(f"{q}\t{d}\t{grade}\n" for q, grades in judged.items() for d, grade in grades.items())
    beir(search, documents, queries, train="twin\td1\t1\ntwin\td22\t1", test=test)
    metrics = search.job(sources=["set"], seq_len=12).report("evaluate")["metrics"]

    model = SentenceTransformer(str(search.model), device="cpu")
    model.max_seq_length = 12
    vectors = model.encode(list(documents.values()), normalize_embeddings=True)
    gains, reciprocal, precision = {}, [], []
    for name, grades in judged.items():
        ranked = [list(documents)[n] for n in (-vectors @ model.encode(queries[name])).argsort()]
        ranks = sorted(ranked.index(document) + 1 for document in grades)
        gained = sum(grades.get(d, 0) / math.log2(n + 2) for n, d in enumerate(ranked[:10]))
        gains[name] = gained / (2 + 1 / math.log2(3))
        reciprocal.append((ranks[0] <= 10) / ranks[0])
        precision.append((1 / ranks[0] + 2 / ranks[1]) / 2)
    expected = {
        "ndcg@10": sum(gains.values()) / 8,
        "mrr@10": sum(reciprocal) / 8,
        "map": sum(precision) / 8,
        "ndcg@10_seen": (gains["q1"] + gains["q2"]) / 2,
        "queries_seen": 2,
        "queries_in_train": 1,
        "truncated_passages": 0.25,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    lines = map(json.loads, (Path(metrics["files"]) / "queries.jsonl").read_text().splitlines())
    assert {line["query"]: line["ndcg@10"] for line in lines} == pytest.approx(gains)
    assert len((Path(metrics["files"]) / "run-1.trec").read_text().splitlines()) == 8 * 40


def test_a_document_with_the_querys_id_is_dropped_only_on_request(search):
    beir(search, {"1": "apple", "2": "apple pie"}, {"1": "apple"}, test="1\t2\t1")
    scores = [
        search.report("evaluate", "--set", f"ignore_identical_ids={on}")["metrics"]["mrr@10"]
        for on in (False, True)
    ]
    assert scores == [0.5, 1]


_IDS = st.text("07aé ", max_size=3) | st.text("x", min_size=7, max_size=18)


@given(st.lists(_IDS, max_size=12), st.lists(_IDS, max_size=12), st.integers(0, 12))
def test_the_join_equals_a_dictionary(corpus, judged, cut):
    columns = (
        pa.chunked_array([judged], pa.string()),
        pa.chunked_array([corpus[:cut], corpus[cut:]], pa.string()),
    )
    if len(set(corpus)) < len(corpus):
        with pytest.raises(DuplicateIdError) as caught:
            join(*columns, Path())
        first, second = caught.value.rows
        assert first < second
        assert corpus[first] == corpus[second]
    else:
        assert join(*columns, Path()).tolist() == [
            corpus.index(name) if name in corpus else -1 for name in judged
        ]


@given(
    st.text("07aé-", min_size=1),
    st.text("07aé-", min_size=1),
    st.integers(-2, 4),
    st.text('01.-e\t "x', max_size=12),
)
def test_a_qrels_line_gives_its_judgment_or_a_reason(query, document, grade, noise):
    for line in (f"{query}\t{document}\t{grade}", f"{query} 0 {document} {grade}.0 "):
        assert tables.parse_judgment(line) == (query, document, grade)
    try:
        kinds = list(map(type, tables.parse_judgment(noise)))
    except Invalid:
        kinds = [str, str, int]
    assert kinds == [str, str, int]


def with_qrels(search, name, **source):
    beir(search, DOCUMENTS, QUERIES, train="1\t007\t1\n")
    search.write(f"set/{name}", "2 0 7 1\n")
    return search.job(sources=[{"path": "set", **source}])


@pytest.mark.parametrize(
    "name", ["qrels.eval.tsv", "test/qrels.txt", "Qrels-TEST.txt", "qrels.dev.small.tsv"]
)
def test_qrels_that_are_named_for_testing_are_held_out(search, name):
    assert [sample["split"] for sample in with_qrels(search, name).inspect()] == ["train", "held_out"]


@pytest.mark.parametrize(
    "name", ["2019qrels-pass.txt", "qrels.dl19-passage.txt", "dl20/qrels.txt", "qrels.train-dev.tsv"]
)
def test_qrels_whose_split_is_unclear_are_refused_with_the_way_to_name_it(search, name):
    assert f"`qrels: {{test: {name}}}`" in with_qrels(search, name).refusal()
    job = with_qrels(search, name, qrels={"train": "qrels/train.tsv", "test": name})
    assert [sample["split"] for sample in job.inspect()] == ["train", "held_out"]


@pytest.mark.parametrize(
    "record",
    [
        {"query": "q", "positive": "a b", "negatives": ["c", "d"]},
        {"query": "q", "pos": "['a b']", "neg": "['c' 'd']"},
        {"anchor": "q", "positive": "a b", "hard_negative_1": "c", "hard_negative_2": "d", "label": 0.2},
        {
            "query": "q",
            "positive_passages": [{"title": "a", "text": "b"}],
            "negative_passages": [{"text": "c"}, {"text": "d"}],
        },
        {
            "question": "q",
            "positive_ctxs": [{"text": "a b"}],
            "hard_negative_ctxs": [{"text": "c"}],
            "negative_ctxs": [{"text": "d"}],
        },
        {
            "messages": [{"role": "user", "content": "q"}],
            "positive_messages": [[{"role": "user", "content": "a b"}]],
            "negative_messages": [[{"role": "user", "content": text}] for text in "cd"],
        },
    ],
)
def test_every_spelling_of_negatives_gives_the_same_group(search, record):
    assert joined(search.job([record])) == [("q", ["a b"], ["c", "d"])]
    assert search.prepare()["unread_keys"] == {}


def test_a_list_that_was_saved_abbreviated_is_refused(search):
    assert "in place of some items" in search.job([{"query": "q", "pos": "['a' 'b' ... 'y' 'z']"}]).refusal()


def test_eval_qrels_are_a_split_of_their_own(search):
    with_qrels(search, "qrels/eval.tsv")
    search.write("set/qrels/test.tsv", "1 0 7 1\n")
    job = search.job(sources=["set"], eval_split="eval")
    assert [sample["split"] for sample in job.inspect()] == ["train", "held_out"]


@pytest.mark.parametrize(
    "keys", [{"hard_negatives": [3, 4]}, {"hard_negatives": ["d"], "pos_scores": [1], "neg_scores": [0]}]
)
def test_ids_and_unscored_lists_beside_neg_stay_unread(search, keys):
    assert joined(search.job([{"query": "q", "pos": ["a"], "neg": ["c"]} | keys])) == [("q", ["a"], ["c"])]
    assert list(search.prepare()["unread_keys"]) == ["hard_negatives"]


def test_a_decimal_comma_and_spaces_around_a_list_are_read(search):
    search.write("t.csv", "query;pos;score\nq; ['a'] ;0,75\nr;b;0,25\n")
    assert joined(search.job(sources=["t.csv"])) == [("q", ["a"], [])]
    assert "not a number" in search.job([{"query": "q", "pos": "a", "score": "1,250"}]).refusal()


@pytest.mark.parametrize(
    ("line", "text"), [('1\t"a ""b"""', 'a " b "'), ('"1"\t"a"', "a"), ('1\t"a"', '" a "'), ('1\t"a', '" a')]
)
def test_texts_that_a_spreadsheet_has_quoted_lose_only_those_quotes(search, line, text):
    search.write("set/corpus.tsv", "7\tc\n")
    search.write("set/queries.tsv", f"{line}\n")
    search.write("set/qrels.txt", "1 0 7 1\n")
    assert joined(search.job(sources=["set"])) == [(text, ["c"], [])]


def test_further_columns_of_a_corpus_without_a_header_are_joined_and_counted(search):
    search.write("set/corpus.tsv", "7\ta\tb\n8\tc\t\n")
    search.write("set/queries.tsv", "1\tq\n")
    search.write("set/qrels.txt", "1 0 7 1\n")
    job = search.job(sources=["set"])
    assert joined(job) == [("q", ["a b"], [])]
    assert job.prepare()["notes"]["rows without a header whose several texts are joined"] == 1


def test_a_collection_is_found_through_a_path_with_a_detour(search):
    beir(search, {"d": "A river."}, {"q": "River?"}, train="q d 1\n")
    assert search.job(sources=["set/qrels/../../set"]).prepare()["samples"] == 1
