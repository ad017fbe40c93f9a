import contextlib
from collections import Counter

import msgspec
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.retrieval.kind import Retrieval
from headrace.plugins.retrieval.settings import RetrievalOptions
from tests.plugins.retrieval.data import WORDS, batches, candidates, contents, groups, pairs
from tests.support import Project, real

GROUP = {"query": "q", "pos": ["p"], "neg": ["n"]}


def parse(record, **options):
    return Retrieval.parse(record, RetrievalOptions(**options), Notes())


def test_pairs_triplets_and_groups_are_one_layout():
    assert parse({"anchor": "q", "positive": "p", "negative": "n"}) == parse(GROUP)
    assert parse(GROUP | {"pos_scores": None, "prompt": None, "type": None}) == parse(GROUP)
    assert parse({"a": "q", "b": "p"}, fields={"query": "a", "pos": "b"}) == parse(GROUP | {"neg": None})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"pos": []}, "no positive"),
        ({"query": " "}, "empty query"),
        ({"pos_scores": [1, 2], "neg_scores": [0]}, "scores do not match passages"),
        ({"pos_scores": [1]}, "scores do not match passages"),
        ({"pos_scores": ["high"], "neg_scores": [0]}, "score is not a number"),
        ({"type": "odd"}, "unknown type"),
        ({"batch_size": 0}, "bad size"),
        ({"neg": [{}]}, "not text"),
    ],
)
def test_an_invalid_group_says_why(change, reason):
    with pytest.raises(Invalid) as caught:
        parse(GROUP | change)
    assert caught.value.reason == reason


_KEYS = "query pos neg negative_1 pos_scores neg_scores prompt answer neg_answer type batch_size label text"
_LEAVES = st.sampled_from([None, True, 0, 2, 1.5, float("nan"), 10**400, "", "a", "only_1neg", {}])


@given(st.dictionaries(st.sampled_from(_KEYS.split()), _LEAVES | st.lists(_LEAVES, max_size=2), max_size=4))
def test_any_json_gives_a_group_that_can_be_stored_or_a_reason(change):
    with contextlib.suppress(Drop):
        parsed = parse(GROUP | change)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(parsed), type=Retrieval.record_type) == parsed


def test_a_group_without_negatives_is_scored_against_the_batch(search):
    (batch,) = batches(search.job(pairs(4)))
    assert [len(each) for each in candidates(batch).values()] == [4] * 4


def test_a_known_positive_is_no_negative(search):
    records = [
        {"query": "a", "pos": ["shared"]},
        {"query": "b", "pos": ["shared"]},
        {"query": "c", "pos": ["own"], "neg": ["elsewhere"]},
        {"query": "d", "pos": ["elsewhere"], "neg": ["own"]},
        {"query": "d", "pos": ["own"]},
    ]
    found = candidates(batches(search.job(records, shuffle=False, group_size=2))[0])
    assert found["a"] == found["b"] == ["shared", "own", "elsewhere", "elsewhere"]
    assert found["d"] == ["shared", "shared", "elsewhere"]


def test_a_group_draws_without_replacement_and_anew_in_each_epoch(search):
    records = [
        {"query": "many", "pos": WORDS[:3], "neg": WORDS[3:]},
        {"query": "few", "pos": ["p"], "neg": ["x", "y"]},
    ]
    drawn = [groups(batch) for batch in batches(search.job(records, group_size=5), 30, rows_per_step=2)]
    assert {each["many"][0] for each in drawn} == set(WORDS[:3])
    assert all(len(set(each["many"][1:]) & set(WORDS[3:])) == 4 for each in drawn)
    assert all(sorted(each["few"]) == ["p", "x", "x", "y", "y"] for each in drawn)


def test_instructions_follow_the_row_its_type_and_the_job(search):
    records = [GROUP | {"answer": "a"}, GROUP | {"prompt": "row"}, GROUP | {"type": "symmetric_sts"}]
    keys = {"query_instruction": "ask", "query_format": "{} : {} ?", "passage_instruction": "doc "}
    shown = [[s["query"], *s["positives"], *s["answers"]] for s in search.job(records, **keys).inspect()]
    assert [[text[6:-6] for text in each] for each in shown] == [
        ["ask : q?", "doc p", "ask : a?"],
        ["row : q?", "doc p"],
        ["ask : q?", "ask : p?"],
    ]


def test_ids_are_the_tokenizers_with_each_limit(search):
    text = "The miller's café, 1850: " + "wheel " * 20
    (batch,) = batches(search.job([{"query": text, "pos": [text]}], seq_len=16, query_len=6))
    tokenizer = transformers.AutoTokenizer.from_pretrained(search.model)
    expected = [tokenizer(text, truncation=True, max_length=limit)["input_ids"] for limit in (6, 16)]
    assert [each.ids.tolist() for each in batch["texts"]] == expected


def test_crop_cuts_new_spans_of_at_most_half_in_each_epoch(search):
    search.job([{"text": " ".join(map(str, range(40)))}], augment=["crop"])
    drawn = [[text.ids.tolist() for text in batch["texts"]] for batch in batches(search, 20, rows_per_step=1)]
    whole = transformers.AutoTokenizer.from_pretrained(search.model)(" ".join(map(str, range(40))))[
        "input_ids"
    ]
    for first, *span, last in (ids for pair in drawn for ids in pair):
        start = whole.index(span[0])
        assert (first, last, whole[start : start + len(span)]) == (whole[0], whole[-1], span)
        assert 0 < start < start + len(span) < len(whole)
        assert len(span) <= 20
    assert len({str(pair) for pair in drawn}) == 20
    assert "augment: [crop]" in search.job().refusal()


def test_shuffle_text_reorders_only_long_positives(search):
    long = "a" * 40 + "b" * 40 + "c" * 40
    records = [{"query": "x", "pos": [long]}, {"query": "y", "pos": ["a b c"], "neg": [long]}]
    (batch,) = batches(search.job(records, augment=[{"use": "shuffle_text", "probability": 1}], group_size=2))
    (shuffled,) = groups(batch)["x"]
    assert sorted(shuffled.split()) == ["a" * 40, "b" * 40, "c" * 40] != shuffled.split()
    assert (groups(batch)["y"], candidates(batch)["x"].count(long)) == (["a b c", long], 0)


def test_each_flagembedding_file_keeps_its_own_rules_in_one_job(search):
    folder = real("retrieval/flagembedding-examples/embedder")
    search.job(sources=[folder], batching="same_source", seq_len=64, train={"rows_per_step": 4})
    files = {
        msgspec.json.decode(line)["query"]: path.stem
        for path in folder.rglob("*.jsonl")
        for line in path.read_bytes().splitlines()
    }
    found = {}
    for batch in batches(search):
        (name,) = {files[query] for query in contents(batch, "queries")}
        in_batch = bool(batch["allowed"].sum() > batch["groups"].numel())
        found[name] = max(found.get(name, ()), (*batch["groups"].shape, in_batch))
    assert found == {
        "msmarco": (4, 8, True),
        "nq": (4, 8, True),
        "nli": (4, 2, True),
        "sts": (2, 8, True),
        "AmazonClassification": (2, 5, False),
        "Banking77Classification": (2, 8, False),
        "arXiv_title": (2, 8, False),
        "bioRXiv_title": (2, 8, False),
    }
    report = search.report("run", "--set", "train.distill=kl_div")
    assert (report["records"]["kept"], report["steps"]) == (80, 3 * 3 + 5 * 5)


@pytest.mark.parametrize(("policy", "sizes"), [("merge", [4, 4, 4]), ("drop", [4, 4])])
def test_small_files_are_merged_or_dropped(search, policy, sizes):
    for name, rows in {"a": slice(8), "b": slice(8, 10), "c": slice(10, 12)}.items():
        search.write(f"d/{name}.jsonl", pairs(12)[rows])
    search.job(sources=["d"], batching="same_source", small_sources={"below": 3, "policy": policy})
    assert [batch["denominator"] for batch in batches(search)] == sizes


def test_weights_are_fractions_of_queries_whatever_the_batch_sizes(search):
    search.write("a.jsonl", pairs(40)[:30])
    search.write("b.jsonl", pairs(40)[30:])
    sources = [{"path": "a.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 3, "batch_size": 2}]
    drawn = Counter(
        n for b in batches(search.job(sources=sources, batching="same_source"), 300) for n in b["source"]
    )
    assert drawn[1] / drawn.total() == pytest.approx(0.75, abs=0.01)


@pytest.fixture(scope="module", params=["mixed", "same_source", "clustered"])
def manifest(request, tmp_path_factory, shared_store, bert):
    project = Project(tmp_path_factory.mktemp("resume"), shared_store, bert, "retrieval")
    project.write("a.jsonl", pairs(30, 4)[:19])
    project.write("b.jsonl", pairs(30, 4, answer="maybe")[19:])
    clusters = {"clusters": {"size": 8}} if request.param == "clustered" else {}
    return project.job(
        sources=["a.jsonl", "b.jsonl"], batching=request.param, group_size=3, **clusters
    ).manifest()


def test_an_epoch_has_each_query_once_and_the_next_another_order(manifest):
    loader = headrace.load(manifest, rows_per_step=5, epochs=2)
    queries = [query for batch in loader for query in contents(batch, "queries")]
    assert sorted(queries[:30]) == sorted(queries[30:]) == sorted(each["query"] for each in pairs(30))
    assert queries[:30] != queries[30:]


@given(st.integers(0, 20), st.sampled_from([1, 2, 4]), st.integers(1, 7))
def test_a_resume_on_any_number_of_ranks_gives_the_same_step(manifest, stop, size, rows):
    whole = headrace.load(manifest, rows_per_step=rows, prefetch=0)
    stream = iter(whole)
    for _ in range(stop):
        next(stream)
    state, expected = whole.state_dict(), next(stream)
    texts = []
    for rank in range(size):
        loader = headrace.load(manifest, rows_per_step=rows, rank=rank, world_size=size, prefetch=0)
        loader.load_state_dict(state)
        batch = next(iter(loader))
        assert torch.equal(batch["allowed"], expected["allowed"])
        assert batch["offset"] == len(texts) or not batch["texts"]
        texts += batch["texts"]
    assert [text.ids.tolist() for text in texts] == [text.ids.tolist() for text in expected["texts"]]
