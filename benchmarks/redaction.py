"""What `redact` finds in labelled texts, what it changes in GSM8K, and what it adds to a preparation.

python -m benchmarks.redaction DATA [--only quality]

The rules were tried on the templates whose id is divisible by 4, so the others are also scored apart.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from benchmarks import inputs
from benchmarks.driving import headrace
from headrace.plugin import Notes
from headrace.plugins.filters.redact import Redact

TYPES = {
    "EMAIL_ADDRESS": "email",
    "PHONE_NUMBER": "phone",
    "CREDIT_CARD": "card",
    "IBAN_CODE": "iban",
    "IP_ADDRESS": "ip",
    "US_SSN": "ssn",
}
REPEATS = 3


def count_spans(texts: list[dict[str, Any]]) -> dict[str, Counter[str]]:
    """Count by type. A value is found only if all its letters and digits go, under the right type."""
    redactor, counts = (
        Redact().open(None, ()),
        {name: Counter[str]() for name in ("labelled", "found", "right")},
    )
    for each in texts:
        text = each["full_text"]
        labelled = [
            (TYPES[span["entity_type"]], span["start_position"], span["end_position"])
            for span in each["spans"]
            if span["entity_type"] in TYPES
        ]
        found = [(span.type.name, span.start, span.end) for span in redactor.find(text)]
        counts["labelled"].update(name for name, _, _ in labelled)
        counts["found"].update(name for name, _, _ in found)
        counts["right"].update(
            name
            for name, start, end in labelled
            if any(
                other == name and all(a <= n < b for n in range(start, end) if text[n].isalnum())
                for other, a, b in found
            )
        )
    return counts


def read_labelled(data: Path) -> list[dict[str, Any]]:
    return json.loads((data / "personal-data/synth_dataset_v2.part.json").read_bytes())


def measure_quality(data: Path) -> bool:
    texts, met = read_labelled(data), True
    for title, chosen in (
        ("all texts", texts),
        ("unseen templates", [t for t in texts if t["template_id"] % 4]),
    ):
        labelled, found, right = count_spans(chosen).values()
        recall, precision = right.total() / labelled.total(), right.total() / found.total()
        print(f"{title}: recall {recall:.3f} of {labelled.total()}, precision {precision:.3f}")
        print(
            *(f"  {name}: {right[name]} of {labelled[name]}, {found[name]} found" for name in labelled),
            sep="\n",
        )
        met &= min(recall, precision) >= 0.9
    redactor, records = Redact().open(None, ()), inputs.gsm8k(data)
    changed = sum(redactor.filter(record, Notes()) is not record for record in records)
    print(f"GSM8K: {changed} of {len(records):,} records change.")
    return met and changed < 0.001 * len(records)


def measure_time(data: Path, folder: Path) -> bool:
    personal = [{"text": each["full_text"]} for each in read_labelled(data)]
    met = True
    for name, records, count in (
        ("GSM8K", inputs.gsm8k(data), 7473),
        ("GSM8K, repeated", inputs.gsm8k(data), 100_000),
        ("tau-bench, repeated", inputs.tau_bench(data), 600),
        ("labelled texts, repeated", personal, 50_000),
    ):
        job = {"kind": "chat", "model": inputs.MODEL, "sources": ["data.jsonl"], "seq_len": 8192}
        job |= {"chat_template": str(inputs.template("qwen3"))} if "tau" in name else {}
        # Each store starts with the tokenizer in it, since resolving that would hide the difference.
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        (folder / "data.jsonl").write_text("".join(inputs.distinct_lines(records[::-1], 20)))
        headrace("prepare", folder / "job.yaml", "--direct", "--store", folder / name)
        shutil.rmtree(folder / name / "jobs")
        (folder / "data.jsonl").write_text("".join(inputs.distinct_lines(records, count)))
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for redacts in [False, True] * REPEATS:
            (folder / "job.yaml").write_text(yaml.safe_dump(job | {"filters": ["redact"] * redacts}))
            with tempfile.TemporaryDirectory() as store:
                shutil.copytree(folder / name, store, dirs_exist_ok=True)
                start = time.perf_counter()
                result = headrace("prepare", folder / "job.yaml", "--direct", "--store", store)
                seconds[redacts].append(time.perf_counter() - start)
        plain, redacting = median(seconds[False]), median(seconds[True])
        changed = result["notes"].get("records with personal data, redacted", 0)
        print(
            f"{name}: {plain:.1f} s and {redacting:.1f} s, {redacting / plain:.2f} times. "
            f"{changed:,} of {count:,} records change."
        )
        met &= redacting <= 2 * plain
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["quality"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = [measure_quality(args.data), args.only or measure_time(args.data, Path(scratch))]
    sys.exit(0 if all(met) else "A target was missed.")
