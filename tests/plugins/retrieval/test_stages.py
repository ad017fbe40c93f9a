import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from headrace.plugins.retrieval import search as searching
from headrace.plugins.retrieval.clustering import spherical_k_means
from headrace.plugins.retrieval.embedder import Embedder
from tests import tiny
from tests.plugins.retrieval.data import WORDS, batches, beir, contents, groups, pairs

DOCUMENTS = {f"d{n}": f"{WORDS[n % 14]} {WORDS[n // 14 + 1]} number {n}" for n in range(30)}


def negatives(job):
    return [[text[6:-6] for text in each["negatives"]] for each in job.inspect()]


@pytest.fixture
def embedded(monkeypatch):
    texts, forward = [], Embedder.forward
    monkeypatch.setattr(
        Embedder, "forward", lambda self, some: texts.extend(t.content for t in some) or forward(self, some)
    )
    return texts


def test_bm25_mines_the_window_and_never_a_positive_or_its_copy(search):
    documents = {f"d{n}": " ".join(["mill"] * (6 - n) + ["dust"] * n) for n in range(7)}
    beir(
        search,
        documents | {"copy": documents["d2"]},
        {"q": "mill", "t": "dust"},
        train="q\td2\t1",
        test="t\td6\t1",
    )

    def mined(**mine):
        return negatives(search.job(sources=["set"], mine=mine))

    assert mined(ranks=[1, 5]) == [[documents[name] for name in ("d1", "d3", "d4")], []]
    assert mined(ranks=[0, 99], below=0.95)[0] == [documents[name] for name in ("d3", "d4", "d5")]
    assert len(mined(ranks=[0, 99], count=2)[0]) == 2


def test_dense_mining_takes_the_models_ranks(search):
    beir(search, DOCUMENTS, {"q": "stone"}, train="q\td1\t1")
    model = SentenceTransformer(str(search.model), device="cpu")
    scores = model.encode(list(DOCUMENTS.values()), normalize_embeddings=True) @ model.encode("stone")
    expected = [DOCUMENTS[f"d{n}"] for n in np.argsort(-scores)[2:9] if n != 1]
    assert negatives(search.job(sources=["set"], mine={"model": search.model, "ranks": [2, 9]})) == [expected]


def test_a_grown_corpus_embeds_only_its_new_documents(search, embedded):
    def mine_and_score(documents):
        embedded.clear()
        beir(search, documents, {"q": "stone", "t": "apple"}, train="q\td1\t1", test="t\td2\t1")
        search.job(sources=["set"], mine={"model": search.model}).report("evaluate")
        return [text for text in embedded if text in documents.values()]

    search.store = search.folder / "own"
    assert sorted(mine_and_score(DOCUMENTS)) == sorted(DOCUMENTS.values())
    assert mine_and_score(DOCUMENTS | {"new": "fresh flour"}) == ["fresh flour"]


def test_the_teacher_scores_own_and_mined_passages_once(search, monkeypatch):
    teacher = tiny.save_encoder(
        search.folder / "teacher", head="AutoModelForSequenceClassification", num_labels=1
    )
    search.job(pairs(4, 1), teacher="teacher", mine={"ranks": [0, 3]}, group_size=3)
    (batch,) = batches(search)
    reference = CrossEncoder(str(teacher), device="cpu", activation_fn=torch.nn.Identity())
    for (query, passages), scores in zip(groups(batch).items(), batch["teacher"], strict=True):
        assert scores.tolist() == pytest.approx(
            reference.predict([(query, p) for p in passages]).tolist(), abs=1e-4
        )
    monkeypatch.setattr(CrossEncoder, "predict", None)
    assert search.prepare("--set", "query_instruction=again")["samples"] == 4


def test_distilling_without_scores_is_refused(search):
    assert "Name a `teacher`" in search.job(pairs(4, 1), train={"distill": "m3"}).refusal("run")


def test_clustered_batches_hold_similar_pairs_and_are_cached(search, embedded):
    records = [
        {"query": f"{word} " * 9 + str(n), "pos": [f"{word} " * 12 + str(n)]}
        for n in range(8)
        for word in WORDS[:3]
    ]
    search.job(records, batching="clustered", clusters={"size": 8})
    topics = [{query.split()[0] for query in contents(batch, "queries")} for batch in batches(search)]
    assert [len(each) for each in topics] == [1] * 6
    embedded.clear()
    assert (search.prepare()["parts"]["built"], embedded) == (0, [])


def test_k_means_ends_with_each_point_nearest_its_own_centre():
    points = np.random.default_rng(0).normal(size=(90, 4))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    members = spherical_k_means(points, 5, 0)
    centres = np.stack([points[members == n].sum(0) for n in range(5)])
    assert np.array_equal((points @ centres.T / np.linalg.norm(centres, axis=1)).argmax(1), members)


def test_a_search_in_blocks_is_exact(monkeypatch):
    monkeypatch.setattr(searching, "_MAX_QUERIES_PER_CHUNK", 3)
    queries, documents = torch.randn(57, 4, generator=torch.Generator().manual_seed(0)).split([7, 50])
    assert torch.equal(
        searching.search(queries, documents.split(6), 10)[1], (queries @ documents.T).topk(10).indices
    )
