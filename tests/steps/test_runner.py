import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import headrace
from headrace.errors import HeadraceError
from headrace.manifest import read_manifest
from headrace.tokenizer.encoder import Encoded, Encoder
from tests import tiny
from tests.plugins.sources.test_finding import zipped
from tests.support import chat, jsonl, sums


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 2000)
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 2000)


def test_a_second_prepare_builds_nothing_and_an_append_builds_only_the_end(fresh, small_parts):
    first = fresh.job(sums(200)).prepare()
    assert first["parts"]["built"] > 8
    assert fresh.prepare() == first | {"parts": {"built": 0, "reused": first["parts"]["built"]}}
    assert fresh.job(sums(201)).prepare()["parts"]["built"] == 1


def test_a_new_name_seed_or_holdout_builds_nothing(fresh):
    fresh.job(sums(20)).prepare()
    (fresh.folder / "data.jsonl").rename(fresh.folder / "moved.jsonl")
    assert fresh.job(sources=["moved.jsonl"], seed=4, holdout=0.3).prepare()["parts"]["built"] == 0
    assert fresh.inspect()[0]["record"] == "moved.jsonl:1"


def test_an_edit_with_the_same_path_size_and_time_is_rebuilt(fresh):
    assert fresh.job([chat("q", "cat")]).trained() == [["cat<|im_end|>"]]
    before = (fresh.folder / "data.jsonl").stat()
    os.utime(fresh.write("data.jsonl", [chat("q", "dog")]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fresh.trained() == [["dog<|im_end|>"]]


def test_an_edited_template_is_rebuilt(fresh):
    fresh.write("t.jinja", tiny.CHATML)
    fresh.job([chat("q", "a")], chat_template="t.jinja").prepare()
    fresh.write("t.jinja", tiny.CHATML.replace("m.content }}", "m.content }}!"))
    assert fresh.trained() == [["a!<|im_end|>"]]


KILLED_AT_A_RENAME = """
import os, pathlib, signal, sys
from headrace.cli.main import main
method, folder, left = sys.argv[1], sys.argv[2], int(sys.argv[3])
original = getattr(pathlib.Path, method)
def dying(self, target):
    global left
    left -= folder in pathlib.Path(target).parts
    if left == 0:
        if self.is_file():
            os.truncate(self, self.stat().st_size // 2)
        else:
            max(self.rglob("*.jsonl")).unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return original(self, target)
setattr(pathlib.Path, method, dying)
main(sys.argv[4:])
"""


@pytest.mark.parametrize(
    "moment", [("rename", "unpacked", "1"), ("replace", "objects", "8"), ("replace", "manifests", "2")]
)
def test_what_a_killed_run_leaves_is_never_taken_as_complete(fresh, moment):
    fresh.job(sums(1)).prepare()  # stores the tokenizer
    fresh.write("a.zip", zipped({"a.jsonl": jsonl(sums(5, 10)), "b.jsonl": jsonl(sums(5, 20))}))
    arguments = fresh.job(sources=["a.zip"]).arguments("prepare", "--direct", "--workers", 1)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_AT_A_RENAME, *moment, *arguments]).returncode
        == -signal.SIGKILL
    )
    survivor = fresh.inspect()
    fresh.store = fresh.folder / "other"
    assert survivor == fresh.inspect()
    assert len(survivor) == 10


def test_a_corrupt_shard_is_noticed_and_built_again(fresh):
    store, manifest = read_manifest(path := fresh.job(sums(5)).manifest())
    shard = store.path(manifest.sources[0].shards[0].shard)
    whole = shard.read_bytes()
    shard.write_bytes(whole[:400] + bytes([whole[400] ^ 1]) + whole[401:])
    with pytest.raises(HeadraceError, match="corrupt"):
        next(iter(headrace.load(path)))
    assert fresh.prepare()["parts"]["built"] == 1
    assert shard.read_bytes() == whole


def test_the_manifest_is_the_same_with_any_number_of_workers(fresh, small_parts):
    alone = Path(fresh.job(sums(200), holdout=0.1).manifest())
    fresh.store = fresh.folder / "other"
    assert Path(fresh.prepare("--workers", 2)["manifest"]).read_bytes() == alone.read_bytes()


def test_a_fast_tokenizer_that_disagrees_is_replaced_for_the_whole_source(fresh, small_parts, monkeypatch):
    records = [*sums(100), chat("q", "Zebra é")]
    expected = fresh.job(records, fast_tokenizer=False).ids()
    honest = Encoder._encode_fast

    def wrong(self, texts):
        encoded = honest(self, texts)
        return Encoded(encoded.ids[::-1], encoded.offsets) if "Zebra" in texts[-1] else encoded

    monkeypatch.setattr(Encoder, "_encode_fast", wrong)
    assert "the fast tokenizer gave other ids" in fresh.job(records).cli("prepare").err
    assert fresh.ids() == expected


def test_a_manifest_of_a_later_format_is_refused_by_name(fresh):
    path = Path(fresh.job(sums(1)).manifest())
    path.write_text(path.read_text().replace('"format":1', '"format":99'))
    with pytest.raises(headrace.JobError, match="format version 99"):
        headrace.load(path)


def test_one_command_repairs_a_store_whose_files_a_power_cut_emptied(fresh, small_parts):
    expected = fresh.job(sums(60)).ids()
    for path in fresh.store.glob("objects/*/*"):
        path.unlink()
        path.touch()
    assert fresh.ids() == expected
