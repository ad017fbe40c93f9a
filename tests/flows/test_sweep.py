import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from headrace.flows import sweep
from headrace.job.variants import split_values
from tests.evaluation.colours import colour_job, replies


def test_a_sweep_prepares_once_ranks_on_validation_and_promotes_none(fresh, monkeypatch):
    preparations, prepare = [], sweep.prepare_data
    monkeypatch.setattr(sweep, "prepare_data", lambda each: preparations.append(each) or prepare(each))
    job = colour_job(fresh, {"clip": None}, holdout=0.2)
    result = job.report("sweep", "--set", "train.lr=1e30,1e-6,0.02")
    best, worse, diverged = result["variants"]
    assert [best["settings"], worse["settings"]] == [["train.lr=0.02"], ["train.lr=1e-6"]]
    assert best["metrics"][result["metric"]] > worse["metrics"]["exact_match"]
    assert "diverged" in diverged["error"]
    assert {line["source"] for line in replies(best["metrics"])} == {"data.jsonl"}
    assert len(preparations) == 1
    assert job.report("status")["current"] is None
    again = job.cli("sweep", "--set", "train.lr=1e-6,0.02", "--set", "seed=0")
    assert "with --set seed=0 --set train.lr=0.02." in again.out
    assert "Training for" not in again.err
    assert again.out.index("train.lr=0.02") < again.out.index("train.lr=1e-6")


def test_a_sweep_leaves_an_unfinished_run_of_the_job_to_continue(fresh, monkeypatch):
    from tests.training.runs import interrupt

    job = colour_job(fresh, {"steps": 4, "checkpoint_every": 1}, holdout=0.2, gate=False)
    interrupt(job, monkeypatch, at=2)
    job.report("sweep", "--set", "train.lr=0.01,0.02")
    assert job.report("status")["training"] == "continue"
    assert "Continuing after step 2" in job.cli("run").err


def test_the_variants_are_subflows(fresh, prefect):
    from prefect.client.orchestration import get_client

    from headrace.orchestration import server

    job = colour_job(fresh, {"steps": 2}, holdout=0.2, name="swept")
    assert len(job.report("sweep", "--set", "seed=1,2", direct=False)["variants"]) == 2
    server.wait_until_recorded()
    with get_client(sync_client=True) as client:
        runs = [run for run in client.read_flow_runs() if str(fresh.file) in str(run.parameters)]
    assert sorted(bool(run.parent_task_run_id) for run in runs) == [False, True, True]
    assert all(run.state.is_completed() for run in runs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["train.lr=0.1"], "several values"),
        (["train.lr=0.1,fast"], "train.lr"),
        (["train.lr=0.1,0.2", "train.lr=0.3"], "given twice"),
        (["train.lr=0.1,0.2", "holdout=0"], "cannot be 0"),
        ([f"{key}={','.join(map(str, range(1, 12)))}" for key in ("seed", "train.steps")], "at most 100"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(fresh, flags, message):
    job = colour_job(fresh, holdout=0.2)
    assert message in job.refusal("sweep", *(each for flag in flags for each in ("--set", flag)))
    assert not (fresh.store / "manifests").exists()


VALUES = st.integers() | st.text("a, :[]{}'", max_size=5)


@given(
    st.lists(VALUES | st.lists(VALUES) | st.fixed_dictionaries({"rank": VALUES}), min_size=1, unique_by=repr)
)
def test_only_commas_outside_of_quotes_and_brackets_separate_values(values):
    listed = yaml.safe_dump(values, default_flow_style=True, width=10**6).strip()[1:-1]
    assert [yaml.safe_load(each.removeprefix("key=")) for each in split_values(f"key={listed}")] == values
