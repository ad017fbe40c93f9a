"""Looks for a text in every file of a store, without any help from the code under test."""

import io
import zipfile
from pathlib import Path

import numpy as np

from tests import tiny


def read_files(root):
    if isinstance(root, Path):
        return {str(path): path.read_bytes() for path in root.rglob("*") if path.is_file()}
    from fsspec import url_to_fs

    file_system, path = url_to_fs(root, skip_instance_cache=True)
    return file_system.cat(file_system.find(path))


def spell(text, tokenizer):
    """The text as bytes, and its tokens as arrays of each width, as JSON and as MessagePack."""
    import msgspec

    ids = tokenizer.encode(text, add_special_tokens=False)
    assert len(ids) >= 4
    arrays = [np.array(ids, dtype).tobytes() for dtype in ("<u2", "<u4", "<u8")]
    lists = [separator.join(map(str, ids)).encode() for separator in (",", ", ")]
    narrow = [bytes(ids)] if max(ids) < 256 else []
    return [text.encode(), *arrays, *lists, *narrow, b"".join(map(msgspec.msgpack.encode, ids))]


def holders(text, *roots, tokenizer=None):
    spellings, found = spell(text, tokenizer or tiny.small_tokenizer()), []
    for name, data in (pair for root in roots for pair in read_files(root).items()):
        if data.startswith(b"PK\3\4"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            data = b"".join(map(archive.read, archive.namelist()))
        found += [name] * any(each in data for each in spellings)
    return found
