"""The qrels join, beside a bare Arrow join of the two id columns.

python -m benchmarks.join
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import gettempdir

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.plugins.retrieval.join import join

DOCUMENTS, JUDGMENTS, RUNS = 5_000_000, 1_000_000, 5


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(prefix: str) -> float:
    random = np.random.default_rng(0)
    ids = pc.binary_join_element_wise(prefix, pa.array(random.permutation(DOCUMENTS)).cast(pa.string()), "")
    rows = random.integers(DOCUMENTS, size=JUDGMENTS)
    corpus, judged = pa.chunked_array([ids]), pa.chunked_array([ids.take(rows)])
    if not np.array_equal(join(judged, corpus, Path(gettempdir())), rows):
        raise SystemExit("The join gave wrong rows.")
    left, right = pa.table({"id": corpus}), pa.table({"id": judged})
    sides = [
        lambda: join(judged, corpus, Path(gettempdir())),
        lambda: left.join(right, "id", join_type="inner"),
        lambda: right.join(left, "id", join_type="inner"),
    ]
    times = [[seconds(side) for side in sides] for _ in range(RUNS)]
    ours, *bare = map(statistics.median, zip(*times, strict=True))
    print(f"| `{prefix}1234567` | {min(bare):.2f} | {ours:.2f} | {ours / min(bare):.2f} |")
    return ours / min(bare)


if __name__ == "__main__":
    print("| Ids like | Arrow, seconds | Headrace, seconds | Ratio |\n|---|---|---|---|")
    sys.exit(0 if max(map(ratio, ["", "msmarco_passage_"])) < 3 else "The target was missed.")
