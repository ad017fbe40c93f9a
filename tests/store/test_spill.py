import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.plugins.retrieval import join as joining
from headrace.store import spill
from tests.support import sums


def test_deduplication_on_disk_drops_what_it_does_in_memory(fresh, monkeypatch):
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 3000)
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 3000)
    job = fresh.job(sums(150) + sums(200)[::-1])
    in_memory = job.manifest()
    monkeypatch.setattr(spill, "MAX_BUFFER_BYTES", 1000)
    assert job.manifest() == in_memory
    expected = [(f"data.jsonl:{351 - n}", f"same as data.jsonl:{n}") for n in range(150, 0, -1)]
    assert [(drop["record"], drop["detail"]) for drop in job.drops()] == expected
    assert not list(job.store.glob("scratch/*"))


@given(st.lists(st.lists(st.integers(0, 999), max_size=20), max_size=5))
def test_a_spill_keeps_every_row_and_its_order(tmp_path_factory, runs):
    spilled = spill.Spill(
        tmp_path_factory.getbasetemp(), np.dtype(int), lambda rows: rows % 3, max_buffer_bytes=200
    )
    for run in runs:
        spilled.add(np.array(run, int))
    rows = [row for array in spilled.drain() for row in array.tolist()]
    assert sorted(rows, key=lambda row: row % 3) == sorted(
        (n for run in runs for n in run), key=lambda row: row % 3
    )


def test_the_join_in_partitions(tmp_path, monkeypatch):
    monkeypatch.setattr(joining, "PARTITION_ROWS", 7)
    names = [f"d{n}" for n in range(40)]
    corpus = pa.chunked_array([names[:13], names[13:]])
    rows = joining.join(pa.chunked_array([["d39", "x", "d0", "d13", "d39"]]), corpus, tmp_path)
    assert joining.take_texts(corpus, rows) == ["d39", None, "d0", "d13", "d39"]
    with pytest.raises(joining.DuplicateIdError) as error:
        joining.join(corpus, pa.chunked_array([names, ["d5"]]), tmp_path)
    assert error.value.rows == (5, 40)
