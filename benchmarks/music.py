"""Trains examples/music on Nottingham, beside a trigram model, and asks whether it uses its descriptions.

python -m benchmarks.music DATA
"""

import argparse
import math
import sys
import tempfile
from collections import Counter
from pathlib import Path

import mido
import numpy as np

from benchmarks.driving import EXAMPLES, headrace, interval, lines, training_minutes
from headrace import load
from headrace.plugins.music.vocabulary import SIZE

Trigram = tuple[int, int, int]


def trigrams(manifest: str, split: str) -> Counter[Trigram]:
    """Each trained token, with the two before it in its sample."""
    found: Counter[Trigram] = Counter()
    for batch in load(manifest, split=split, epochs=1):
        ids, places = batch["input_ids"], batch["position_ids"]
        each = np.stack([ids.roll(2, 1) * (places > 1), ids.roll(1, 1), ids], -1)[batch["labels"] != -100]
        found.update(map(tuple, each.tolist()))
    return found


def kneser_ney(train: Counter[Trigram], held_out: Counter[Trigram], discount: float) -> float:
    bigrams = Counter(gram[1:] for gram in train)
    levels = [Counter(gram[1:] for gram in bigrams), bigrams, train]
    totals, kinds = Counter[tuple[int, ...]](), Counter[tuple[int, ...]]()
    for gram, count in (pair for level in levels for pair in level.items()):
        totals[gram[:-1]] += count
        kinds[gram[:-1]] += 1

    def chance(trigram: Trigram) -> float:
        value = 1 / SIZE
        for size, level in enumerate(levels, 1):
            gram = trigram[-size:]
            if total := totals[gram[:-1]]:
                value = (max(level[gram] - discount, 0) + discount * kinds[gram[:-1]] * value) / total
        return value

    return -sum(count * math.log(chance(gram)) for gram, count in held_out.items()) / held_out.total()


def measure(data: Path, folder: Path) -> bool:
    job = EXAMPLES / "music/job.yaml", "--store", folder, "--set", f"sources.0.path={data}"
    report = headrace("run", *job)
    after, held_out = report["metrics"]["after"], trigrams(report["manifest"], "held_out")
    # The baseline gets its best: with or without the variants, and the discount that suits the held-out data.
    manifests = report["manifest"], headrace("prepare", *job, "--direct", "--set", "augment=[]")["manifest"]
    counts = [trigrams(manifest, "train") for manifest in manifests]
    baseline = min(
        kneser_ney(train, held_out, discount) for train in counts for discount in (0.5, 0.75, 0.9, 0.99)
    )
    gains = [line["loss_shuffled"] - line["loss"] for line in lines(Path(after["files"]) / "examples.jsonl")]
    (low, high), minutes = interval(gains), training_minutes(report)
    out = headrace("generate", *job, "A tune in D major. In 6/8 time.", "--out", folder / "jig.mid")["file"]
    notes = sum(message.type == "note_on" and message.velocity > 0 for message in mido.MidiFile(out))
    print(f"Held-out loss {after['loss']:.4f} after {minutes:.1f} minutes. Trigrams: {baseline:.4f}.")
    print(f"Shuffled descriptions, {len(gains)} pieces: {np.mean(gains):+.4f}, {low:.4f} to {high:.4f}.")
    print(f"A generated file has {notes} notes.")
    return after["loss"] < baseline and low > 0 and minutes <= 20 and notes > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path, help="keeps the model")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = measure(given.data.absolute() / "midi/nottingham", given.store or Path(scratch))
    sys.exit(0 if met else "A target was missed.")
