"""Times the training of an embedder and of a reranker beside sentence-transformers, on SciFact.

Both sides take the same batches with the same loss, the model's dropout, and fused AdamW with clipping. The
peer runs its own losses in a bare loop, which spares it its trainer's overhead.

python -m benchmarks.encoders DATA [embedder|reranker ...]
"""

import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.comparing import RUNS, Line, serve
from benchmarks.driving import lines
from headrace.flows.prepare import prepare_data
from headrace.models.precision import has_fast_bf16
from headrace.training.builder import RunBuilder
from headrace.workspace import open_workspace

TARGET = 1.5
STEPS = 3
"""The first of them is not timed."""
JOBS = {
    "embedder": (
        {"kind": "retrieval", "model": "sentence-transformers/all-MiniLM-L6-v2", "group_size": 2},
        16,
    ),
    "reranker": ({"kind": "reranking", "model": "cross-encoder/ms-marco-MiniLM-L6-v2", "group_size": 6}, 3),
}


class Peer:
    """`MultipleNegativesRankingLoss`, or `ListNetLoss` with labels whose softmax is all on the positive."""

    def __init__(self, name: str, precision: str, pairs_per_pass: int | None = None) -> None:
        from sentence_transformers import CrossEncoder, SentenceTransformer
        from sentence_transformers.cross_encoder.losses import ListNetLoss
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        self.is_embedder, self.is_mixed = name == "embedder", precision == "bf16"
        self.model = (SentenceTransformer if self.is_embedder else CrossEncoder)(JOBS[name][0]["model"])
        self.loss = (
            MultipleNegativesRankingLoss(self.model)
            if self.is_embedder
            else ListNetLoss(self.model, mini_batch_size=pairs_per_pass)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 2e-5, weight_decay=0, fused=True)

    def compute_loss(self, batch: Any) -> torch.Tensor:
        with torch.autocast("cpu", enabled=self.is_mixed):
            if self.is_embedder:
                texts = [text.content for text in batch["texts"]]
                return self.loss([self.model.preprocess(texts[column::3]) for column in range(3)], None)
            passages = [[text.content for text in each.passages] for each in batch["lists"]]
            labels = [torch.tensor([100.0] + [0.0] * (len(each) - 1)) for each in passages]
            return self.loss([[each.query.content for each in batch["lists"]], passages], labels)

    def time(self, batches: list[Any]) -> float:
        self.model.train()
        seconds = []
        for batch in batches:
            start = time.perf_counter()
            self.compute_loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
        return sum(seconds[1:])


def compare_one(data: str, folder: Path, name: str, precision: str) -> Line:
    keys, rows = JOBS[name]
    job = keys | {
        "sources": [str(Path(data, "retrieval/scifact").absolute())],
        "mine": {"model": "bm25", "ranks": [0, 30]},
        "train": {"steps": STEPS, "rows_per_step": rows, "precision": precision, "device": "cpu"},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    with open_workspace(folder / "job.yaml", workers=1) as workspace:
        manifest = prepare_data(workspace).manifest

        def build() -> RunBuilder:
            return RunBuilder(workspace, manifest, workspace.base_model, workspace.job.training)

        def time_headrace() -> tuple[float, int]:
            builder, run = build(), Path(tempfile.mkdtemp(dir=folder))
            builder.fit(builder.manifest_feed(), run, lambda _: {})
            steps = [line for line in lines(run / "metrics.jsonl") if "tokens" in line][1:]
            return sum(s["tokens"] / s["tokens_per_second"] for s in steps), sum(s["tokens"] for s in steps)

        builder = build()
        batches = list(islice(builder.loader("train"), STEPS))
        settings = [None] if name == "embedder" else [2, 6, 18]
        peers = [Peer(name, precision, pairs) for pairs in settings]
        builder.learner.module.eval()
        peers[0].model.eval()
        with torch.no_grad():
            ours = sum(float(term.metrics["loss"]) for term in builder.learner.terms(batches[0]))
            theirs = float(peers[0].compute_loss(batches[0]))
        if abs(ours - theirs) > (1e-3 if precision == "fp32" else 5e-2):
            raise SystemExit(f"Without dropout, the losses differ: {ours} and {theirs}")
        peer = min(peers, key=lambda each: each.time(batches)) if len(peers) > 1 else peers[0]
        turns = [(peer.time(batches), *time_headrace()) for _ in range(RUNS)]
    peer_seconds, own_seconds, tokens = map(statistics.median, zip(*turns, strict=True))
    ratio = peer_seconds / own_seconds
    print(
        name,
        precision,
        f"loss {ours:.5f} {theirs:.5f}",
        getattr(peer.loss, "mini_batch_size", ""),
        turns,
        flush=True,
    )
    return Line(
        f"Train the {name} on SciFact in {precision}",
        f"sentence-transformers: {tokens / peer_seconds:,.0f} tokens/s",
        f"{tokens / own_seconds:,.0f} tokens/s",
        f"{ratio:.2f}x",
        f"{TARGET}x",
        ratio >= TARGET,
    )


def compare(data: str, *names: str) -> list[Line]:
    with tempfile.TemporaryDirectory() as folder:
        return [
            compare_one(data, Path(folder), name, precision)
            for name in names or JOBS
            for precision in ("fp32", "bf16")[: 1 + has_fast_bf16("cpu")]
        ]


if __name__ == "__main__":
    serve(dict, compare)
