"""What each release offered is still there, and what it stored still opens. `record.py` adds a release."""

import json
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import headrace
from tests.releases.interface import facts
from tests.releases.record import tensors
from tests.support import Project

HERE = Path(__file__).parent


def name(path):
    return str(path.relative_to(HERE))


@pytest.mark.parametrize("listed", sorted(HERE.glob("*/interface.txt")), ids=name)
def test_the_interface_has_lost_nothing(listed):
    assert sorted(set(listed.read_text().splitlines()).difference(facts())) == []


@pytest.fixture(params=sorted(HERE.glob("*/*.tar.xz")), ids=name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="tar")
    return Project(tmp_path, tmp_path / "store", "model"), json.loads(
        (tmp_path / "expected.json").read_text()
    )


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
