"""Times the qrels join against a bare Arrow join of the two id columns.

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

DOCUMENTS = 5_000_000
JUDGMENTS = 1_000_000
RUNS = 5
MAX_RATIO = 3


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that one call takes."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_ratio(prefix: str) -> float:
    """Print a table row for ids that start with `prefix`, and return Headrace's time divided by Arrow's.

    Arrow is timed with the tables in both orders, and the faster one counts.
    """
    random = np.random.default_rng(0)
    ids = pc.binary_join_element_wise(prefix, pa.array(random.permutation(DOCUMENTS)).cast(pa.string()), "")
    rows = random.integers(DOCUMENTS, size=JUDGMENTS)
    corpus = pa.chunked_array([ids])
    judged = pa.chunked_array([ids.take(rows)])
    if not np.array_equal(join(judged, corpus, Path(gettempdir())), rows):
        raise SystemExit("The join gave wrong rows.")
    left = pa.table({"id": corpus})
    right = pa.table({"id": judged})
    joins = [
        lambda: join(judged, corpus, Path(gettempdir())),
        lambda: left.join(right, "id", join_type="inner"),
        lambda: right.join(left, "id", join_type="inner"),
    ]
    times = [[time_call(function) for function in joins] for _ in range(RUNS)]
    headrace_seconds, *arrow_seconds = map(statistics.median, zip(*times, strict=True))
    ratio = headrace_seconds / min(arrow_seconds)
    print(f"| `{prefix}1234567` | {min(arrow_seconds):.2f} | {headrace_seconds:.2f} | {ratio:.2f} |")
    return ratio


if __name__ == "__main__":
    print("| Ids like | Arrow, seconds | Headrace, seconds | Ratio |\n|---|---|---|---|")
    sys.exit(0 if max(map(measure_ratio, ["", "msmarco_passage_"])) < MAX_RATIO else "The target was missed.")
