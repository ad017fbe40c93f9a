"""Scheduled and remote runs: a real server, real process workers and a real browser."""

import contextvars
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
import urllib.request
from pathlib import Path

import psutil
import pytest
from prefect import states
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.events import emit_event
from prefect.events.schemas.automations import AutomationCore

from headrace.orchestration import server
from tests import tiny
from tests.orchestration.support import (
    KEEP_ALL,
    TRAIN,
    artifacts_of,
    ended,
    events_of,
    logs_of,
    run_here,
    runs_of,
    start,
    until,
)
from tests.support import Project, jsonl, sums


@pytest.fixture(scope="module")
def workers(prefect, s3, tmp_path_factory):
    """Each starts in an empty folder, and has a cache of its own."""
    quick = {"PREFECT_API_URL": prefect, "PREFECT_WORKER_QUERY_SECONDS": "1", **s3.environment}
    started = [
        subprocess.Popen(
            [sys.executable, "-m", "prefect", "worker", "start", "--pool", pool, "--type", "process"],
            cwd=tmp_path_factory.mktemp(pool),
            env=os.environ | quick | {"HEADRACE_CACHE": str(tmp_path_factory.mktemp("cache"))},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        for pool in ("cpu", "gpu")
    ]
    yield
    for worker in started:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def test_workers_that_see_only_prefect_and_s3_prepare_on_the_cpu_pool_and_train_on_the_gpu_pool(
    fresh, client, prefect, workers, s3, bucket
):
    from prefect.blocks.system import Secret

    s3.files.pipe_file(f"{bucket}/Qz0data/a.jsonl", jsonl(sums(30)).encode())
    Secret(value=f"{bucket}/Qz0data").save("data")
    job = Project(fresh.folder / "laptop", f"{bucket}/store", "model")
    shutil.copytree(fresh.model, job.folder / "model")
    job.write("t.jinja", tiny.CHATML)
    job.write("mine.py", KEEP_ALL)
    keys = {"sources": ["${secret:data}"], "chat_template": "t.jinja", "filters": ["mine:KeepAll"]}
    keys |= {"export": [{"use": "copy", "path": f"{bucket}/served"}], "time_limit": "1h"}
    job.job(name="team", seq_len=96, holdout=0.3, gate={}, train=TRAIN, schedule="0 2 29 2 *", **keys)
    assert job.report("deploy")["deployments"] == ["headrace-pipeline/team"]
    shutil.rmtree(job.folder)
    deployment = client.read_deployment_by_name("headrace-pipeline/team")
    assert deployment.schedules[0].schedule.cron == "0 2 29 2 *"
    assert all(
        each["title"] and each["description"]
        for each in deployment.parameter_openapi_schema["properties"].values()
    )

    command = [
        sys.executable,
        "-m",
        "prefect",
        "deployment",
        "run",
        "headrace-pipeline/team",
        "--watch",
        "--watch-interval",
        "1",
    ]
    subprocess.run(command, env=os.environ | {"PREFECT_API_URL": prefect}, check=True, timeout=280)
    (parent,) = (run for run in runs_of(client, "headrace-pipeline/team") if run.state.is_completed())
    (child,) = runs_of(client, "headrace-train/team")
    assert [(run.work_pool_name, run.name.rsplit(" ", 2)[0]) for run in (parent, child)] == [
        ("cpu", "team"),
        ("gpu", "train team"),
    ]
    assert (parent.state.name, parent.state.message[:18]) == ("Promoted", "The gate passed it")
    assert s3.files.exists(f"{bucket}/served/current.json")
    until(lambda: "Report: s3://" in logs_of(client, parent))
    logs = logs_of(client, parent) + logs_of(client, child)
    assert ("step 3/3" in logs, "this run has no limit" in logs) == (True, False)
    tagged = {"id": ["prefect.tag.headrace"]}  # the automation of release 0.1.0 waits for this very event
    until(
        lambda: (
            "prefect.flow-run.Completed" in events_of(client, f"prefect.flow-run.{parent.id}", related=tagged)
        )
    )
    # A server that restarts forgets its leases, and a run that holds one ends at the next renewal.
    held = [state.state_details for run in (parent, child) for state in client.read_flow_run_states(run.id)]
    assert {details.deployment_concurrency_lease_id for details in held} == {None}

    shown = {
        each.key: each
        for each in client.read_artifacts(artifact_filter=ArtifactFilter(key={"like_": "team-"}))
    }
    assert client.read_flow_run(shown["team-records"].flow_run_id).tags == ["headrace"]  # so it is watched
    assert "| 30 |" in shown["team-records"].data
    assert "⟦It is 0.<|im_end|>⟧" in shown["team-samples"].data
    assert "95% interval" in shown["team-gate"].data
    assert (shown["team-loss"].data[:18], shown["team-loss"].flow_run_id) == ("data:image/svg+xml", parent.id)
    own = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [child.id]}))
    assert [each.data for each in own if each.description == "`train`"] == [100]
    assert "Qz0" not in repr([shown, logs, deployment, client.read_flow_runs(), client.read_task_runs()])


def test_the_top_runs_page_tells_the_nights_apart_and_its_retry_keeps_the_finished_parts(
    fresh, site, client, prefect, request
):
    fresh.write("notes.jsonl", [{"text": f"Note {n}."} for n in range(30)])
    sources = [{"path": "notes.jsonl", "kind": "text"}, site.add("/more.jsonl", jsonl(sums(20, 50)))]
    keys = {"name": "nightly", "sources": sources, "seq_len": 96, "holdout": 0.2, "train": TRAIN}
    fresh.job(gate={}, **keys).report("deploy", "--cpu-pool", "idle")
    deployment = client.read_deployment_by_name("headrace-pipeline/nightly")
    page = request.getfixturevalue("page")

    def take_picture(name):
        """For the manual. The graph of the tasks is drawn last, on a canvas."""
        if folder := os.environ.get("SCREENSHOTS"):
            page.wait_for_timeout(5000)
            page.screenshot(path=Path(folder, f"{name}.png"))

    def show(run, state, *causes):
        """Carries the run out, and looks at its page in the UI that Prefect 3.10 keeps."""
        assert run_here(client, client.read_flow_run(run.id)).name == state
        until(lambda: f"Finished in state {state}" in logs_of(client, run))
        page.goto(f"{prefect.removesuffix('/api')}/v2/runs/flow-run/{run.id}")
        page.get_by_text(state, exact=True).first.wait_for()
        for cause in causes:
            page.get_by_text(cause).first.wait_for(state="attached")
        take_picture(state.lower())
        return run

    def new_run():
        return client.create_flow_run_from_deployment(deployment.id, parameters={"train_deployment": None})

    page.set_viewport_size({"width": 1280, "height": 1200})
    site.faults = [503] * 3
    run = show(new_run(), "Failed", "more.jsonl: the server answered 503")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Retry").click()
    page.get_by_role("alertdialog").get_by_role("button", name="Retry").click()
    until(lambda: client.read_flow_run(run.id).state.is_scheduled())
    show(
        run,
        "Promoted",
        "The gate passed it",
        "are new to the current model",
        "Training: 3 steps",
        "report.html",
    )
    (account,) = artifacts_of(client, "nightly-records")
    assert "Parts: 1 built, 1 reused" in account.data
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("Promoted: what this run has done").wait_for()
    take_picture("artifacts")

    show(new_run(), "Unchanged", "Nothing has changed, so nothing was trained", "of which 0 are new")
    assert [len(artifacts_of(client, f"nightly-{key}")) for key in ("gate", "loss")] == [1, 1]
    assert sorted(each.data.split()[1] for each in artifacts_of(client, "nightly-night")) == [
        "Promoted",
        "Unchanged",
    ]
    site.add("/more.jsonl", jsonl(sums(26, 50)))
    fresh.job(gate={"margin": 9}, **keys)
    show(new_run(), "Refused", "The gate refused it: loss", "Score: loss on")

    curve = artifacts_of(client, "nightly-loss")[0]
    page.goto(f"{prefect.removesuffix('/api')}/v2/artifacts/artifact/{curve.id}")
    page.locator("img[src^='data:image/svg+xml;base64']").wait_for()


@pytest.fixture
def unattended(fresh, client):
    """A job on pools that have no worker, so a test decides how its runs go."""
    name = fresh.folder.name[-12:]
    fresh.job(sums(9), name=name).report("deploy", "--cpu-pool", "idle", "--gpu-pool", "idle")
    return name


def test_a_crashed_child_is_started_again_and_a_failed_or_cancelled_one_ends_its_parent(
    fresh, client, unattended
):
    from headrace.flows.pipeline import pipeline

    def end_children():
        for number, state in enumerate(
            [states.Crashed(), states.Failed(message="No room."), states.Cancelled()]
        ):
            child = until(lambda n=number: runs_of(client, f"headrace-train/{unattended}")[n:])[0]
            client.set_flow_run_state(child.id, state, force=True)

    threading.Thread(target=end_children, daemon=True).start()
    options = {
        "store": str(fresh.store),
        "workers": 1,
        "train_deployment": f"headrace-train/{unattended}",
        "return_state": True,
    }
    failed, cancelled = (pipeline(str(fresh.file), **options) for _ in range(2))
    assert (failed.is_failed(), "No room." in failed.message, cancelled.is_cancelled()) == (True, True, True)


@pytest.mark.parametrize("remote", [False, True])
def test_a_retry_after_the_training_failed_prepares_and_trains_again(
    fresh, client, unattended, monkeypatch, remote
):
    from prefect.flow_engine import run_flow

    from headrace.flows.pipeline import pipeline, train

    def work():
        for number in range(2 * remote):
            child = until(lambda n=number: runs_of(client, f"headrace-train/{unattended}")[n:])[0]
            context.run(run_flow, train, flow_run=child, parameters=child.parameters, return_type="state")

    context = contextvars.copy_context()
    threading.Thread(target=work, daemon=True).start()
    options = {"job": str(fresh.file), "store": str(fresh.store), "workers": 1}
    options |= {"train_deployment": f"headrace-train/{unattended}"} if remote else {}
    with monkeypatch.context() as patch:
        patch.setattr("headrace.training.optimizer.Optimizer.step", None)
        failed = pipeline(**options, return_state=True)
    assert failed.is_failed()
    run = failed.state_details.flow_run_id
    client.set_flow_run_state(run, states.AwaitingRetry(), force=True)
    for path in fresh.store.glob("runs/pending/*"):
        path.unlink()  # as when the failure came before the first step
    assert run_flow(pipeline, flow_run=client.read_flow_run(run), parameters=options)["promoted"]


def test_a_silent_run_and_its_subflow_are_marked_crashed_and_it_is_continued_or_revived(client, unattended):
    from headrace.flows.pipeline import prepare

    (silence,) = client.read_automations_by_name("headrace: mark silent runs as crashed")
    usual = silence.model_dump(include={"name", "trigger", "actions"})
    brief = AutomationCore.model_validate(usual | {"trigger": usual["trigger"] | {"within": 10}})
    client.update_automation(silence.id, brief)

    def beat(run):
        tag = {"prefect.resource.id": "prefect.tag.headrace", "prefect.resource.role": "tag"}
        emit_event(
            "prefect.flow-run.heartbeat", {"prefect.resource.id": f"prefect.flow-run.{run.id}"}, related=[tag]
        )

    try:
        silent, finished = (start(client, unattended) for _ in range(2))
        subflow = client.create_flow_run(prepare, tags=["headrace"])
        for run in (finished, silent, subflow):
            client.set_flow_run_state(run.id, states.Running(), force=True)
            beat(run)
        client.set_flow_run_state(finished.id, states.Completed(name="Promoted"))
        assert [ended(client, run).name for run in (silent, subflow, finished)] == [
            "Crashed",
            "Crashed",
            "Promoted",
        ]
        until(lambda: runs_of(client, f"headrace-pipeline/{unattended}")[2:])
    finally:
        client.update_automation(silence.id, AutomationCore.model_validate(usual))

    def is_revived():
        beat(subflow)
        return client.read_flow_run(subflow.id).state.is_running()

    until(is_revived)
    client.set_flow_run_state(subflow.id, states.Completed())


def test_the_time_limit_cancels_the_training_that_the_pipeline_waits_for(fresh, client, unattended):
    fresh.report("prepare")
    fresh.file.write_text(fresh.file.read_text() + "time_limit: 1h\n")
    training = f"headrace-train/{unattended}"

    def ring():
        until(lambda: runs_of(client, training))
        until(lambda: "_wait_for" in "".join(traceback.format_stack(sys._current_frames()[main])))
        signal.pthread_kill(main, signal.SIGUSR2)

    main = threading.main_thread().ident
    threading.Thread(target=ring, daemon=True).start()
    state = run_here(client, start(client, unattended))
    assert (state.name, "has reached its `time_limit` of 1:00:00" in state.message) == ("Failed", True)
    assert runs_of(client, training)[0].state.is_cancelled()


def test_serve_fires_the_schedule_and_ctrl_c_leaves_nothing_running(fresh):
    fresh.job(sums(9), name="served", schedule={"every": 5}, train=TRAIN)
    environment = os.environ | {
        "PREFECT_HOME": str(fresh.folder / "home"),
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    }
    command = [
        sys.executable,
        "-m",
        "headrace",
        *fresh.arguments("serve", "--json", "--workers", 1, "--port", server.free_port()),
    ]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            ui = json.loads(process.stdout.readline())["ui"]
            assert b"<html" in urllib.request.urlopen(ui).read()
            until(lambda: process.poll() is not None or (fresh.store / "jobs/served/current").exists())
            started = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGINT)
    _, alive = psutil.wait_procs(started, timeout=5)
    assert (process.returncode, [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]) == (0, [])


@pytest.mark.parametrize(
    ("schedule", "message"),
    [("daily", "not a cron line"), ("61 2 * * *", "schedule: Invalid cron"), ({}, "`cron`, or `every`")],
)
def test_a_wrong_schedule_is_refused_before_a_server_starts(fresh, schedule, message):
    assert message in fresh.job(sums(1), schedule=schedule).refusal("deploy")
