import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

import headrace
from headrace.errors import BusyError, CorruptFileError, HeadraceError
from headrace.manifest import read_manifest
from headrace.store import Store
from headrace.store.paths import ensure_local_folder, hold_lock, to_store_path, write_file, write_folder
from headrace.store.remote import lease
from headrace.store.remote.url import Url
from tests.plugins.retrieval.data import pairs
from tests.support import jsonl, sums
from tests.training.runs import interrupt, job_for, uninterrupted, weights
from tests.training.test_launch import TRAIN, WATCHED


def ids(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("objects/*"))


def test_another_machine_streams_the_same_batches_through_a_small_cache_and_an_outage(
    fresh, s3, bucket, monkeypatch
):
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 6000)
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 6000)
    monkeypatch.setattr("headrace.shards.groups.TARGET_GROUP_TOKENS", 4000)
    job = fresh.job(sums(1200), seq_len=128, train={"epochs": 2, "rows_per_step": 32, "device": "cpu"})
    local = job.report("run")
    job.store = bucket
    manifest = job.manifest()
    (job.folder / "data.jsonl").unlink()
    groups = read_manifest(manifest)[1].groups("train")
    shards = [name for group in groups for name in group.shards]
    limit = sum(read_manifest(manifest)[0].path(name).info()["size"] for name in shards) // 4
    assert len(groups) >= 8

    cache = job.folder / "other cache"
    monkeypatch.setenv("HEADRACE_CACHE", str(cache))
    monkeypatch.setenv("HEADRACE_CACHE_SIZE", str(limit))
    s3.fetched.clear()
    seen, began = [], time.monotonic()
    for batch in headrace.load(manifest, epochs=2):
        if not seen:
            assert len(s3.fetched.keys() & set(shards)) < len(shards) / 2
            s3.down_until = time.monotonic() + 10
        seen += ids([batch])
        assert int((cache / "size").read_text() or 0) <= limit
    assert time.monotonic() - began > 10
    assert seen == ids(headrace.load(local["manifest"], epochs=2))
    assert size_of(cache) <= limit
    assert 1.7 * len(shards) <= sum(s3.fetched[name] for name in shards) <= 2.2 * len(shards)

    command = [sys.executable, "-m", "headrace", *job.arguments("train", "--direct", "--json")]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"HEADRACE_CACHE": f"{cache} 2"}
    )
    assert done.returncode == 0, done.stderr
    assert (
        ensure_local_folder(to_store_path(json.loads(done.stdout)["model"])) / "model.safetensors"
    ).read_bytes() == weights(local)
    status = job.report("status")
    assert (status["training"], list(status["unreadable"])) == ("fail", ["data.jsonl"])
    assert len(status["runs"]) == 1
    assert "data.jsonl cannot be read: There is no file" in job.cli("status").out


def test_ranks_that_are_killed_leave_no_lease(fresh, bucket):
    fresh.write("watched.py", WATCHED.format(objective="next_token"))
    fresh.write("kill", "")
    fresh.store = bucket
    job = fresh.job(sums(40), seq_len=96, train=TRAIN | {"objective": "watched:Watched", "devices": 2})
    stopped = job.cli("run")
    assert "A rank has died" in stopped.err
    assert "3 is not divisible by the 2 ranks" in stopped.err
    assert list(to_store_path(bucket).glob("active/*")) == []


def test_a_run_resumes_is_promoted_and_is_cleaned_up_in_the_store(fresh, s3, bucket, monkeypatch):
    job = job_for(fresh)
    whole = uninterrupted(job)
    job.store = bucket
    interrupt(job, monkeypatch, 5)
    (newest,) = s3.files.glob(f"{bucket}/runs/*/checkpoints/step-00000004/weights.safetensors")
    s3.files.pipe_file(newest, b"cut short")
    shutil.rmtree(job.folder / "cache")
    resumed = job.cli("run", "--json")
    assert ("is corrupt" in resumed.err, "Continuing after step 2" in resumed.err) == (True, True)
    first = json.loads(resumed.out)
    assert (
        ensure_local_folder(to_store_path(first["current"])) / "model.safetensors"
    ).read_bytes() == weights(whole)
    assert first["metrics"] == whole["metrics"]
    s3.read_only = True
    try:
        reply = job.report("generate", "1+1?", "--max-tokens", 2)
        assert (reply["model"], bool(reply["text"])) == (first["model"], True)
        assert job.report("trace", "--step", 1)["records"]
        assert "the credentials may write there" in job.refusal("status")
    finally:
        s3.read_only = False

    second = job.report("run", "--set", "seq_len=90", "--set", "gate={}", "--set", "train.start_from=current")
    assert (second["promoted"], job.report("promote")["run"]) == (
        True,
        to_store_path(first["model"]).parent.name,
    )
    job.prepare("--set", "seq_len=80")
    job.prepare()
    with Store.create(bucket).protect_from_gc():
        assert "`gc` runs alone" in job.cli("gc").err
    assert {"objects", "checkpoints", "manifests"} <= job.report("gc")["bytes_by_type"].keys()
    status = job.report("status")
    assert (status["training"], len(status["runs"])) == ("nothing", 2)


def test_retrieval_reads_its_source_from_a_bucket_and_sees_it_change(search, s3, bucket):
    s3.files.pipe_file(f"{bucket}/raw/a.jsonl", jsonl(pairs(20)).encode())
    s3.files.pipe_file(f"{bucket}/raw/notes.csv", b"x")
    search.store = f"{bucket}/store"
    job = search.job(
        sources=[f"{bucket}/raw/*.jsonl"], holdout=0.3, train={"steps": 1}, mine={"model": search.model}
    )
    assert job.report("run")["metrics"]["after"]["ndcg@10"] > 0
    s3.files.pipe_file(f"{bucket}/raw/a.jsonl", (jsonl(pairs(21)) + "oops\n").encode())
    report = job.prepare()
    assert report["records"]["read"] == 22
    assert json.loads(to_store_path(report["drops"]).read_bytes())["record"] == f"{bucket}/raw/a.jsonl:22"
    assert "There is no file at" in job.refusal("prepare", "--set", f"sources.0={bucket}/nothing")


def test_readers_of_one_machine_share_a_fetch_and_a_corrupt_object_is_never_read(s3, bucket, tmp_path):
    store = Store.create(bucket)
    name = store.put(b"shard" * 1000)
    copy = tmp_path / "cache/objects" / name
    copy.write_bytes(b"damaged here")
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: bytes(store.get(name)), range(4))) == {b"shard" * 1000}
    assert s3.fetched[name] == 1
    copy.unlink()
    store.path(name).write_bytes(b"damaged there")
    with pytest.raises(CorruptFileError, match="is removed"):
        store.get(name)
    assert not store.has(name)


def test_a_folder_that_was_cut_short_does_not_count(bucket, monkeypatch):
    folder, upload = to_store_path(bucket) / "model", Url.upload
    with monkeypatch.context() as patch:
        patch.setattr(Url, "upload", lambda url, file: upload(url, file) if url.name == "a" else 1 / 0)
        with pytest.raises(ZeroDivisionError), write_folder(folder) as temp_folder:
            [(temp_folder / name).write_text(name) for name in "ab"]
    assert (list(folder.list_files()), folder.exists()) == (["a"], False)
    with write_folder(folder) as temp_folder:
        (temp_folder / "c").write_text("c")
    assert [path.name for path in ensure_local_folder(folder).iterdir()] == ["c"]


def test_a_lease_excludes_others_and_ends_with_its_holder(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    lock, inside, overlaps = to_store_path(bucket) / "lock", threading.Lock(), []

    def contend(_):
        with hold_lock(lock):
            overlaps.append(inside.locked())
            with inside:
                time.sleep(0.05)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(contend, range(8)))
    assert overlaps == [False] * 8
    with hold_lock(lock), pytest.raises(BusyError, match="taken"), hold_lock(lock, if_busy="taken"):
        pass

    (lock / "of a machine that vanished").write_bytes(b"")
    began = time.monotonic()
    with hold_lock(lock, if_busy="taken") as held:
        assert time.monotonic() - began > 1
        held.file.unlink()  # as a successor does
        time.sleep(0.6)
        with pytest.raises(BusyError, match="ran out"):
            write_file(to_store_path(bucket) / "late", b"")


def test_an_outage_is_told_once_and_so_is_its_end(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").write_bytes(b"there")
    read, until = LocalFileSystem.cat_file, time.monotonic() + 1

    def flaky(files, path):
        if time.monotonic() < until:
            raise ConnectionError("away")
        return read(files, path)

    monkeypatch.setattr(LocalFileSystem, "cat_file", flaky)
    with caplog.at_level("INFO", "headrace"), ThreadPoolExecutor(4) as threads:
        assert set(threads.map(Url.read_bytes, [Url(f"local://{tmp_path}/file")] * 4)) == {b"there"}
    assert (caplog.text.count("does not answer"), caplog.text.count("answers again")) == (1, 1)


@pytest.mark.parametrize(("has_answered", "max_seconds"), [(False, 15), (True, 120)])
def test_retries_back_off_and_give_up_sooner_on_a_host_that_never_answered(
    tmp_path, monkeypatch, has_answered, max_seconds
):
    monkeypatch.setattr("headrace.store.remote.host._hosts", {})
    url = Url(f"local://{tmp_path}/file")
    if has_answered:
        url.write_bytes(b"there")

    def fail(files, path):
        raise ConnectionError("away.")

    waits = []
    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "cat_file", fail)
        patch.setattr(time, "sleep", waits.append)
        patch.setattr(time, "monotonic", lambda: sum(waits))
        with pytest.raises(HeadraceError) as caught:
            url.read_bytes()
    assert (str(caught.value), caught.value.retry) == (f"Cannot reach {url}: away", True)
    assert waits[:6] == [0.25, 0.5, 1, 2, 4, 4]
    assert sum(waits[:-1]) < max_seconds <= sum(waits)


def test_a_local_store_imports_neither_fsspec_nor_tenacity(tmp_path):
    program = (
        "import sys; from headrace.store import Store; store = Store.create(sys.argv[1]);"
        "store.get(store.put(b'x')); print([name for name in ('fsspec', 'tenacity') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).strip() == "[]"


def test_a_wrong_address_is_a_clear_error(fresh, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    job = fresh.job(sums(3))
    for job.store, cause in [
        ("s3://other/store", "refuses access"),
        ("s3://key:secret@bucket/store", "give credentials in the environment"),
        ("nothing://store", "is no address that `fsspec` can open"),
        *((each, "Write s3://BUCKET/PATH") for each in ("s3:/a/b", "s3//a/b", "s3://", "s3:///b", "s3:a")),
    ]:
        message = job.refusal()
        assert (cause in message, "secret" in message) == (True, False), message
    job.store = "s3://third/store"
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"))
    assert "Invalid endpoint" in job.refusal()
    monkeypatch.setenv("HEADRACE_CACHE", str(job.file))
    assert "HEADRACE_CACHE: cannot make the folder" in job.refusal()


def test_any_fsspec_scheme_holds_a_store(fresh, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
    job = fresh.job(sums(9), train={"steps": 1})
    local = job.report("run")
    job.store = f"local://{tmp_path}/elsewhere"
    assert weights({"model": job.report("run")["model"].removeprefix("local://")}) == weights(local)
    assert list(Path(tmp_path, "cache/objects").iterdir())
