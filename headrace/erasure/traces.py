"""Searches the bytes of a whole store for a text, as a check on an erasure."""

from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from headrace.erasure.scanning import Query
from headrace.store import Store
from headrace.store.paths import StorePath

_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".onnx.data", ".bin")
_BLOCK_BYTES = 1 << 20
_MAX_BYTES_PER_CHAR = 12
"""Those of a surrogate pair that is escaped in JSON."""


def find_traces(store: Store, query: Query) -> list[str]:
    """Return the files of the store whose bytes spell one of the query's texts, apart from weights."""
    if not query.texts:
        return []
    overlap = _MAX_BYTES_PER_CHAR * max(map(len, query.texts))

    def check(path: StorePath) -> str | None:
        with path.open("rb") if isinstance(path, Path) else BytesIO(path.read_bytes()) as file:
            data = b""
            while block := file.read(_BLOCK_BYTES):
                data = data[-overlap:] + block
                if query.find_texts(data.decode(errors="replace")):
                    return str(path)
        return None

    paths = (path for path in _iter_files(store) if not path.name.endswith(_WEIGHTS))
    return list(filter(None, store.map(check, paths)))


def _iter_files(store: Store) -> Iterator[StorePath]:
    yield from sorted(filter(Path.is_file, store.local.rglob("*")))
    if not isinstance(store.root, Path):
        yield from (store.root / name for name in store.root.list_files())
