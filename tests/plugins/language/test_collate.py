import numpy as np
import pyarrow as pa
import torch
from hypothesis import given
from hypothesis import strategies as st

import headrace
from headrace.plugins.language.spans import join_views, make_views, renumber_arrays
from tests.support import chat, sums


@given(
    st.sampled_from(["u1", "u2", "f4"]),
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 20), st.integers(0, 20)), min_size=1),
)
def test_spans_of_any_length_are_joined_in_order(dtype, spans):
    arrays = [np.arange(40, dtype=dtype), np.arange(100, 140, dtype=dtype)]
    views = [
        renumber_arrays(make_views(arrays[number], np.array([start]), np.array([length]), 0), number)
        for number, start, length in spans
    ]
    joined = join_views(np.concatenate(views), list(map(pa.py_buffer, arrays)), dtype)
    assert joined.tolist() == [
        value for n, start, length in spans for value in arrays[n][start : start + length]
    ]


def test_a_batch_is_the_same_alone_and_among_others_whose_shards_have_other_dtypes(fresh):
    fresh.write(
        "heavy.jsonl", [chat(f"{n}", {"role": "assistant", "content": "a", "weight": 0.5}) for n in range(9)]
    )
    loader = headrace.load(
        fresh.job(sums(90), sources=["data.jsonl", "heavy.jsonl"], seq_len=96).manifest(),
        rows_per_step=2,
        epochs=2,
    )
    batches = list(loader)
    assert {0, 0.5, 1} == {weight for batch in batches for weight in batch["loss_weights"].unique().tolist()}
    for step, batch in enumerate(batches):
        loader.seek(step)
        for key, value in next(iter(loader)).items():
            assert torch.equal(value, batch[key]) if torch.is_tensor(value) else value == batch[key]
        assert torch.equal(batch["labels"], batch["input_ids"].where(batch["loss_weights"] > 0, -100))
        assert batch["input_ids"].untyped_storage().nbytes() == batch["input_ids"].nbytes
