"""Small retrieval jobs."""

import json
from itertools import islice

import headrace

_WORDS = "river stone apple cloud horse piano garden winter copper market forest candle window tiger"
WORDS = _WORDS.split()


def pairs(count, negatives=0, **keys):
    """Groups with distinct texts, in which a query shares two words with its positive."""

    def topic(number):
        return f"{WORDS[number % 14]} {WORDS[number // 14 % 14]}"

    return [
        {
            "query": f"find {topic(n)} {n}",
            "pos": [f"about {topic(n)} {n}" + " indeed" * (n % 5)],
            "neg": [f"not {n} but {topic(n + k + 1)}" for k in range(negatives)],
            **keys,
        }
        for n in range(count)
    ]


def beir(project, documents, queries, **qrels):
    """Writes the folder `set`. Documents and queries map ids to texts, and qrels are text."""
    for name, texts in (("corpus", documents), ("queries", queries)):
        lines = (json.dumps({"_id": key, "text": text}) + "\n" for key, text in texts.items())
        project.write(f"set/{name}.jsonl", "".join(lines))
    for split, text in qrels.items():
        project.write(f"set/qrels/{split}.tsv", text)
    return project.job(sources=["set"])


def batches(project, count=None, **options):
    options = {"rows_per_step": 4, "epochs": None if count else 1} | options
    return list(islice(headrace.load(project.manifest(), **options), count))


def contents(batch, name):
    return [batch["texts"][index].content for index in batch[name].tolist()]


def candidates(batch):
    """For each query, the passages that it is scored against."""
    passages = contents(batch, "passages")
    return {
        query: [text for text, on in zip(passages, allowed, strict=True) if on]
        for query, allowed in zip(contents(batch, "queries"), batch["allowed"], strict=True)
    }


def groups(batch):
    """For each query, its positive and then its negatives."""
    passages = contents(batch, "passages")
    members = ([passages[n] for n in group if n >= 0] for group in batch["groups"].tolist())
    return dict(zip(contents(batch, "queries"), members, strict=True))


def encode(model, records):
    """A `SentenceTransformer`'s vectors for the queries of pairs, and for their passages."""
    texts = [each["query"] for each in records], [each["pos"][0] for each in records]
    return [model.encode(column, convert_to_tensor=True) for column in texts]


def ndcg(model, records):
    """A `SentenceTransformer`'s nDCG@10, if each pair's query is searched among the passages of all."""
    scores = model.similarity(*encode(model, records))
    ranks = (scores > scores.diag()[:, None]).sum(1)
    return float(((ranks < 10) / (ranks + 2.0).log2()).mean())
