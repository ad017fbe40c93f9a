"""Trains examples/music on Nottingham, compares it with a trigram model, and tests its use of descriptions.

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
from headrace.plugins.music.vocabulary import VOCAB_SIZE

Trigram = tuple[int, int, int]


def count_trigrams(manifest: str, split: str) -> Counter[Trigram]:
    """Count each trained token together with the two tokens before it in its sample."""
    counts: Counter[Trigram] = Counter()
    for batch in load(manifest, split=split, epochs=1):
        ids, positions = batch["input_ids"], batch["position_ids"]
        trigrams = np.stack([ids.roll(2, 1) * (positions > 1), ids.roll(1, 1), ids], -1)
        counts.update(map(tuple, trigrams[batch["labels"] != -100].tolist()))
    return counts


def kneser_ney_loss(train: Counter[Trigram], held_out: Counter[Trigram], discount: float) -> float:
    """Return the held-out cross-entropy of a trigram model with interpolated Kneser-Ney smoothing."""
    bigrams = Counter(gram[1:] for gram in train)
    levels = [Counter(gram[1:] for gram in bigrams), bigrams, train]
    totals, num_followers = Counter[tuple[int, ...]](), Counter[tuple[int, ...]]()
    for gram, count in (pair for level in levels for pair in level.items()):
        totals[gram[:-1]] += count
        num_followers[gram[:-1]] += 1

    def probability(trigram: Trigram) -> float:
        value = 1 / VOCAB_SIZE
        for size, level in enumerate(levels, 1):
            gram = trigram[-size:]
            if total := totals[gram[:-1]]:
                value = (max(level[gram] - discount, 0) + discount * num_followers[gram[:-1]] * value) / total
        return value

    return -sum(count * math.log(probability(gram)) for gram, count in held_out.items()) / held_out.total()


def measure(data: Path, folder: Path) -> bool:
    """Train and generate in the store `folder`, print the results, and return whether the targets hold."""
    job = EXAMPLES / "music/job.yaml", "--store", folder, "--set", f"sources.0.path={data}"
    report = headrace("run", *job)
    after = report["metrics"]["after"]
    held_out = count_trigrams(report["manifest"], "held_out")
    # The baseline is tuned on the held-out data: with or without augmentation, and over its discount.
    manifests = report["manifest"], headrace("prepare", *job, "--direct", "--set", "augment=[]")["manifest"]
    counts = [count_trigrams(manifest, "train") for manifest in manifests]
    baseline = min(
        kneser_ney_loss(train, held_out, discount) for train in counts for discount in (0.5, 0.75, 0.9, 0.99)
    )
    gains = [line["loss_shuffled"] - line["loss"] for line in lines(Path(after["files"]) / "examples.jsonl")]
    low, high = interval(gains)
    minutes = training_minutes(report)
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
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        targets_met = measure(args.data.absolute() / "midi/nottingham", args.store or Path(scratch))
    sys.exit(0 if targets_met else "A target was missed.")
