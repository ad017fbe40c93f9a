"""Appends 1% to a file of over 200 MB, and prepares it again, with deduplication on.

python -m benchmarks.incremental DATA
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.inputs import MODEL, distinct_lines, gsm8k
from headrace.flows.prepare import prepare_job
from headrace.job.file import load_job
from headrace.manifest import read_manifest
from headrace.parallel.machine import available_cores
from headrace.parallel.pool import Pool
from headrace.store import Store
from headrace.store.hashing import digest_file
from headrace.workspace import Workspace

RECORDS, RUNS = 340_000, 3


def one_run(folder: Path, lines: list[str], pool: Pool) -> tuple[float, ...]:
    """The seconds at first, again and of one hashing pass, and the share of bytes that was rebuilt."""
    store, file = Store.create(tempfile.mkdtemp(dir=folder)), folder / "data.jsonl"

    def prepare() -> tuple[float, list[int]]:
        workspace = Workspace(load_job(folder / "job.yaml"), store, pool)
        workspace.recipes  # noqa: B018  (asking the hub for the model is start-up)
        start = time.perf_counter()
        report = prepare_job(workspace)
        seconds, (source,) = time.perf_counter() - start, read_manifest(report["manifest"])[1].sources
        return seconds, [entry.origins[0].first for entry in source.shards[report["parts"]["reused"] :]]

    # Blank lines make each of these a part, so that every worker starts.
    file.write_text("".join(line + " " * (2 << 20) + "\n" for line in lines[-8:]))
    prepare()  # the start-up
    file.write_text("".join(lines[:RECORDS]))
    first, _ = prepare()
    with file.open("a") as appending:
        appending.writelines(lines[RECORDS:])
    again, rebuilt_from = prepare()
    start = time.perf_counter()
    digest_file(file)
    return (
        first,
        again,
        time.perf_counter() - start,
        sum(map(len, lines[rebuilt_from[0] - 1 :])) / file.stat().st_size,
    )


if __name__ == "__main__":
    lines, pool = (
        list(distinct_lines(gsm8k(Path(sys.argv[1])), RECORDS + RECORDS // 100)),
        Pool(available_cores()),
    )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "job.yaml").write_text(
            json.dumps({"kind": "chat", "model": MODEL, "sources": ["data.jsonl"]})
        )
        runs = [one_run(Path(scratch), lines, pool) for _ in range(RUNS)]
    pool.close()
    first, again, hashing, share = map(statistics.median, zip(*runs, strict=True))
    print(f"{sum(map(len, lines[:RECORDS])) / 1e6:.0f} MB: {first:.2f} s, then {again:.2f} s.")
    print(
        f"Hashing: {hashing:.2f} s. Limit: {0.05 * first + hashing:.2f} s. Rebuilt: {share:.2%} of the bytes."
    )
    sys.exit(0 if share <= 0.03 and again <= 0.05 * first + hashing else "A target was missed.")
