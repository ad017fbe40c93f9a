"""What each release offered is still there, and what it stored still opens. `record.py` adds a release."""

import json
import tarfile
from pathlib import Path

import pytest
from bson import json_util
from safetensors.torch import load_file
from torch.testing import assert_close

import headrace
from tests.releases.interface import facts
from tests.releases.record import dump, tensors
from tests.support import Project

HERE = Path(__file__).parent


def name(path):
    return str(path.relative_to(HERE))


@pytest.mark.parametrize("listed", sorted(HERE.glob("*/interface.txt")), ids=name)
def test_the_interface_has_lost_nothing(listed):
    assert sorted(set(listed.read_text().splitlines()).difference(facts())) == []


def extract(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="tar")
    return Project(folder, folder / "store", "model"), json_util.loads((folder / "expected.json").read_text())


@pytest.fixture(params=sorted(HERE.glob("*/*.tar.xz")), ids=name)
def stored(request, tmp_path):
    return extract(request.param, tmp_path)


def numbers(metrics):
    return {key: value for key, value in metrics.items() if isinstance(value, float)}


def test_a_manifest_gives_the_same_batches(stored):
    job, expected = stored
    found, batches = tensors(job.folder / expected["manifest"]), load_file(job.folder / "batches.safetensors")
    assert {key.split()[0] for key in found} == {key.split()[0] for key in batches}
    assert_close({key: found[key] for key in batches}, batches, rtol=0, atol=0, equal_nan=True)
    loader = headrace.load(job.folder / expected["manifest"], rows_per_step=4, epochs=1)
    loader.load_state_dict(expected["loader"])
    assert next(iter(loader))["step"] == 1


def test_a_model_scores_the_same_and_a_stopped_run_continues(stored):
    job, expected = stored
    status = job.report("status")
    assert [run["current"] for run in status["runs"]] == [True]
    scored = job.report("evaluate", "--model", status["current"])["metrics"]
    assert numbers(scored) == pytest.approx(numbers(expected["finished"]), rel=1e-4)

    (job.folder / "data.jsonl").unlink()
    result = job.cli("train", "--json", "--manifest", job.folder / expected["manifest"])
    assert "Continuing after step 2 of 4" in result.err
    resumed = json.loads(result.out)["metrics"]["after"]
    assert numbers(resumed) == pytest.approx(numbers(expected["resumed"]), rel=1e-3)


def test_a_job_gives_the_same_manifest_and_weights_in_an_empty_store(stored, request):
    job, expected = stored
    (released,) = job.store.glob("runs/*/model")
    job.store = job.folder / "empty"
    split = "record" if "0.1.0" in request.node.name else "topic"
    report = job.report("run", "--set", "seed=0", "--set", f"holdout_by={split}")
    assert Path(report["manifest"]).name == Path(expected["manifest"]).name
    assert Path(report["model"]).parent.name == released.parent.name
    found, weights = (load_file(Path(model, "model.safetensors")) for model in (report["model"], released))
    assert found.keys() == weights.keys()
    # A step moves a weight by up to 1e-2, and processors round differently. The gradient of an attention
    # key's bias is zero but for that rounding, which Adam scales up.
    for key in (key for key in weights if not key.endswith("key.bias")):
        assert_close(found[key], weights[key], rtol=0, atol=2e-3, msg=key)


@pytest.mark.parametrize("archive", sorted(HERE.glob("*/services/mongodb.tar.xz")), ids=name)
def test_a_stopped_run_continues_on_its_mongodb_fields(archive, tmp_path, mongod, database, monkeypatch):
    job, expected = extract(archive, tmp_path)
    stopped, resumed = expected["stopped"], expected["resumed"]
    states = {(each.get("trained_count"), *sorted(each.get("headrace", ()))) for each in stopped["Record"]}
    assert states == {
        (1,),
        (None, "format", "holder", "token", "until"),
        (None, "format", "reason", "status"),
    }
    for collection, documents in stopped.items():
        database[collection].insert_many(documents)
    monkeypatch.setenv("ROLLOUTS", f"{mongod.uri}/{database.name}")

    result = job.cli("run", "--json")
    assert "Continuing after step" in result.err
    assert json.loads(result.out)["steps"] == expected["steps"]
    found = dump(database)
    (published,), (released,) = found["HeadraceWeights"], resumed["HeadraceWeights"]
    folder = Path(published.pop("path"))
    assert (folder.name, (folder / "config.json").exists()) == (Path(released.pop("path")).name, True)
    assert found == resumed


@pytest.mark.parametrize("archive", sorted(HERE.glob("*/services/object_store.tar.xz")), ids=name)
def test_the_markers_and_leases_of_an_object_store_still_count(archive, tmp_path, s3, bucket):
    job, expected = extract(archive, tmp_path)
    for path in (path for path in job.store.rglob("*") if path.is_file()):
        s3.files.pipe_file(f"{bucket}/{path.relative_to(job.store)}", path.read_bytes())
    job.store = bucket
    assert "`gc` runs alone" in job.cli("gc").err

    status = job.report("status")
    assert [run["current"] for run in status["runs"]] == [True]
    s3.files.rm(f"{bucket}/evaluations", recursive=True)  # so that the weights are fetched and scored
    scored = job.report("evaluate", "--model", status["current"])["metrics"]
    assert numbers(scored) == pytest.approx(numbers(expected["finished"]), rel=1e-4)

    result = job.cli("run", "--json")
    assert "Continuing after step 2 of 4" in result.err
    resumed = json.loads(result.out)["metrics"]["after"]
    assert numbers(resumed) == pytest.approx(numbers(expected["resumed"]), rel=1e-3)
