"""Runs the examples with their real models, and checks that each does what its comment says.

python -m benchmarks.examples DATA [NAME...]

`loop`, `music` and `scifact` have benchmarks of their own. The public data comes from DATA, and the three
jobs that only claim to train are cut short.
"""

import shutil
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import mido
import yaml

from benchmarks.driving import EXAMPLES, headrace, serving

Outcome = tuple[bool, str]
SHORT = {"seq_len": 512, "train.steps": 6}


class Example:
    """A copy of the examples, with a store of its own."""

    def __init__(self, data: Path, folder: Path) -> None:
        self.data = data
        self.folder = shutil.copytree(EXAMPLES, folder / "examples", ignore=shutil.ignore_patterns(".*"))

    def run(self, job: str, changes: dict[str, Any] | None = None) -> Any:
        self.job = self.folder / job
        flags = [flag for key, value in (changes or {}).items() for flag in ("--set", f"{key}={value}")]
        self.report = headrace("run", self.job, "--direct", *flags)
        return self.report

    def ask(self, prompts: list[str], *flags: object) -> list[str]:
        file = self.folder / "prompts.jsonl"
        file.write_text("".join(f'{{"prompt": "{prompt}"}}\n' for prompt in prompts))
        result = headrace("generate", self.job, "--conversation", file, "--max-tokens", 48, *flags)
        return [reply["text"] for reply in result["replies"]]

    def improves(self, metric: str = "loss") -> Outcome:
        before, after = (self.report["metrics"][when][metric] for when in ("before", "after"))
        return after < before if metric == "loss" else after > before, f"{metric} {before:.3f} to {after:.3f}"


def demo(example: Example) -> Outcome:
    example.run("demo/job.yaml")
    replies = example.ask(
        ["What is flour?", "Why does a river freeze?", "How is bread made?", "What is rye?"]
    )
    return all(reply.startswith("The miller says:") for reply in replies), repr(replies)


def text(example: Example) -> Outcome:
    example.run("small/text.yaml")
    return example.improves()


def retrieval(example: Example) -> Outcome:
    example.run("small/retrieval.yaml")
    return example.improves("ndcg@10")


def rollouts(example: Example) -> Outcome:
    example.run("small/rollouts.yaml")
    sums = [(3, 4), (12, 7), (20, 5), (31, 8), (2, 9), (14, 4), (40, 2), (6, 6)]
    prompts, base = [f"What is {a} + {b}?" for a, b in sums], yaml.safe_load(example.job.read_text())["model"]
    before, after = (
        sum(reply.strip() == f"{a} + {b} = {a + b}" for reply, (a, b) in zip(replies, sums, strict=True))
        for replies in (example.ask(prompts, "--model", base), example.ask(prompts))
    )
    return after > max(before, len(sums) / 2), f"right and brief on {before}, then on {after} of {len(sums)}"


def scales(example: Example) -> Outcome:
    example.run("small/music.yaml")
    wanted = {
        "A rising scale in D major.": [62, 64, 66, 67, 69],
        "A falling scale in E minor.": [71, 69, 67, 66, 64],
    }
    pitches = {}
    for prompt in wanted:
        file = headrace("generate", example.job, prompt, "--out", example.folder / "scale.mid")["file"]
        pitches[prompt] = [m.note for m in mido.MidiFile(file) if m.type == "note_on" and m.velocity]
    return pitches == wanted, repr(pitches)


def plugin(example: Example) -> Outcome:
    """Names the plugins by their classes, so that their package need not be installed."""
    with closing(sqlite3.connect(example.folder / "plugin/shop.db")) as shop, shop:
        shop.execute("create table parts (name, bin, price)")
        shop.executemany("insert into parts values (?, ?, ?)", [(f"bolt M{n}", n % 7, n) for n in range(40)])
    classes = {"kind": "Table", "sources.0.use": "Sqlite", "augment.0.use": "ShuffleLines"}
    example.run("plugin/job.yaml", {k: f"headrace_tables:{v}" for k, v in classes.items()} | {"holdout": 0.2})
    return example.improves()


def gsm8k(example: Example) -> Outcome:
    files = ("train.jsonl.gz", "test.jsonl")
    paths = {f"sources.{n}.path": example.data / "chat/gsm8k" / file for n, file in enumerate(files)}
    dropped = example.run("gsm8k/job.yaml", paths | SHORT | {"holdout": 0.004})["records"]["dropped"]
    has_improved, figures = example.improves()
    return has_improved and any("overlap" in reason for reason in dropped), f"{figures}, dropping {dropped}"


def gsm8k_solutions(example: Example) -> Outcome:
    """A policy loss need not lower the held-out loss, so this asks only that the model has changed."""
    path = example.data / "rollouts/gsm8k-model-solutions"
    report = example.run("gsm8k_solutions/job.yaml", {"sources.0.path": path, **SHORT, "holdout": 0.01})
    read, before, after = report["records"]["read"], *(each["loss"] for each in report["metrics"].values())
    return read == 4 * 1319 and before != after, f"{read} solutions, {example.improves()[1]}"


def wikitext(example: Example) -> Outcome:
    """Trains on WikiText's test split, and scores the start of its validation split."""
    folder, start = example.data / "text/wikitext-2", example.folder / "validation.txt"
    start.write_text("".join((folder / "valid.txt").read_text("utf-8").splitlines(True)[:60]), "utf-8")
    sources = f"[{{path: {folder}/test.txt, split_by: line}}, {{path: {start}, split_by: line, role: eval}}]"
    example.run("wikitext/job.yaml", {"sources": sources, **SHORT})
    return example.improves()


def bfcl(example: Example) -> Outcome:
    with serving(example.data / "chat/bfcl") as url:
        changes = {
            "sources.0.path": f"{url}/BFCL_v4_simple_python.json",
            "sources.0.converter.answers": f"{url}/possible_answer/BFCL_v4_simple_python.json",
            "sources.1.path": f"{url}/BFCL_v4_irrelevance.json",
        }
        report = example.run("bfcl/job.yaml", changes)
    figures = [
        f"{source} {metric} {report['metrics']['before']['sources'][source][metric]:.3f} to {value:.3f}"
        for source, metrics in report["metrics"]["after"]["sources"].items()
        for metric, value in metrics.items()
        if metric.startswith(("tool_calls", "accepted", "prompts"))
    ]
    has_improved, overall = example.improves("tool_calls")
    return has_improved and report["promoted"], "; ".join([overall, *figures])


CHECKS: dict[str, Callable[[Example], Outcome]] = {
    check.__name__: check
    for check in (demo, text, retrieval, rollouts, scales, plugin, gsm8k, gsm8k_solutions, wikitext, bfcl)
}

if __name__ == "__main__":
    data, *names = sys.argv[1:]
    missed = []
    for name in names or CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            began = time.monotonic()
            holds, figures = CHECKS[name](Example(Path(data).absolute(), Path(scratch)))
        print(
            f"{name} {'holds' if holds else 'FAILS'}, in {time.monotonic() - began:.0f} s: {figures}",
            flush=True,
        )
        missed += [name] * (not holds)
    sys.exit(f"These do not do what they say: {', '.join(missed)}." if missed else 0)
