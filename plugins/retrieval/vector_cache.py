"""A cache of a model's outputs by input, so that a corpus that has grown embeds only its new documents."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace import progress
from headrace.errors import CorruptFileError
from headrace.shards.shard import Shard, build_list_column, from_numpy, put_table, to_numpy
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.paths import sorted_glob, touch, write_file

_MAX_VECTORS_PER_SEGMENT = 1024

ComputeVectors = Callable[[list[list[int]]], Iterable[NDArray[Any]]]
"""Takes chunks of indices into the requested keys, and yields the vectors `[len(chunk), dim]` of each."""


class VectorCache:
    """Maps 64-bit keys to float32 vectors, such as embeddings or a teacher's scores.

    `model_key` is all that decides a vector besides its key. The vectors are stored in *segments*, which are
    Arrow tables in the store. A folder for each `model_key` lists them, with one empty file named for each
    segment's digest. A corrupt segment is taken off that list, so its vectors are computed again.
    """

    def __init__(self, store: Store, *model_key: object) -> None:
        self._store = store
        self._folder = store.root / "vectors" / digest_value(*model_key)
        touch(self._folder)  # garbage collection goes by the time of last use
        self._segments: list[NDArray[np.float32]] = []
        self._locations: dict[int, tuple[int, int]] = {}  # key -> (segment, row)
        for marker in sorted_glob(self._folder, "[!.]*"):
            try:
                self._open_segment(marker.name)
            except CorruptFileError:
                marker.unlink(missing_ok=True)

    def get(self, keys: Sequence[int], compute: ComputeVectors, label: str) -> NDArray[np.float32]:
        """Return the vectors `[keys, dim]`, computing each missing one once. `label` names the progress bar.

        Each chunk is stored as soon as it arrives, so an interruption loses only the chunks in progress.
        """
        missing = list({key: index for index, key in enumerate(keys) if key not in self._locations}.values())
        with progress.open_bar(label, len(missing), "text") as bar:
            size = _MAX_VECTORS_PER_SEGMENT
            chunks = [missing[start : start + size] for start in range(0, len(missing), size)]
            for indices, vectors in zip(chunks, compute(chunks), strict=True):
                self._add_segment([keys[index] for index in indices], vectors.astype(np.float32))
                bar.update(len(indices))
        return np.stack(
            [self._segments[segment][row] for segment, row in map(self._locations.__getitem__, keys)]
        )

    def _add_segment(self, keys: list[int], vectors: NDArray[np.float32]) -> None:
        offsets = np.arange(len(keys) + 1) * vectors.shape[1]
        columns = {
            "key": from_numpy(np.array(keys, np.uint64)),
            "vector": build_list_column(vectors.ravel(), offsets),
        }
        digest = put_table(self._store, pa.table(columns))
        write_file(self._folder / digest, b"")
        self._open_segment(digest)

    def _open_segment(self, digest: str) -> None:
        shard = Shard(self._store, digest)
        segment = len(self._segments)
        self._segments.append(to_numpy(shard.table["vector"].chunk(0).values).reshape(len(shard), -1))
        self._locations |= {key: (segment, row) for row, key in enumerate(shard.column("key").tolist())}
