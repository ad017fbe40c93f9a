"""Scheduled and remote runs: a real server, real process workers and a real browser."""

import contextvars
import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
from prefect import states
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter, DeploymentFilter, FlowRunFilter, LogFilter
from prefect.events import emit_event
from prefect.events.schemas.automations import AutomationCore

from headrace.orchestration import server
from tests.support import jsonl, sums

TRAIN = {"steps": 3, "lr": 0.01}


@pytest.fixture
def client(prefect):
    with get_client(sync_client=True) as opened:
        yield opened


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


def runs_of(client, deployment):
    chosen = DeploymentFilter(id={"any_": [client.read_deployment_by_name(deployment).id]})
    return sorted(client.read_flow_runs(deployment_filter=chosen), key=lambda run: run.created)


def ended(client, run):
    return until(lambda: (state := client.read_flow_run(run.id).state).is_final() and state)


def logs_of(client, run):
    return "\n".join(log.message for log in client.read_logs(LogFilter(flow_run_id={"any_": [run.id]})))


@pytest.fixture(scope="module")
def workers(prefect):
    quick = {"PREFECT_API_URL": prefect, "PREFECT_WORKER_QUERY_SECONDS": "1"}
    started = [
        subprocess.Popen(
            [sys.executable, "-m", "prefect", "worker", "start", "--pool", pool, "--type", "process"],
            env=os.environ | quick,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        for pool in ("cpu", "gpu")
    ]
    yield
    for worker in started:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def test_a_deployment_run_prepares_on_the_cpu_pool_and_trains_on_the_gpu_pool(
    fresh, client, prefect, workers
):
    fresh.job(sums(30), name="team", seq_len=96, holdout=0.3, gate={}, train=TRAIN, schedule="0 2 29 2 *")
    assert fresh.report("deploy")["deployments"] == ["headrace-pipeline/team"]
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
    assert "step 3/3" in logs_of(client, child)
    assert (fresh.store / "jobs/team/current/README.md").exists()

    shown = {
        each.key: each.data
        for each in client.read_artifacts(artifact_filter=ArtifactFilter(key={"like_": "team-"}))
    }
    assert ("| 30 |" in shown["team-records"], "⟦It is 0.<|im_end|>⟧" in shown["team-samples"]) == (
        True,
        True,
    )
    assert (shown["team-loss"][:18], "95% interval" in shown["team-gate"]) == ("data:image/svg+xml", True)
    own = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [child.id]}))
    assert [each.data for each in own if each.description == "`train`"] == [100]


def test_the_ui_shows_why_a_run_failed_and_its_retry_keeps_the_finished_parts(
    fresh, site, client, prefect, workers, request
):
    fresh.write("notes.jsonl", [{"text": f"Note {n}."} for n in range(30)])
    sources = [{"path": "notes.jsonl", "kind": "text"}, site.add("/more.jsonl", jsonl(sums(20, 50)))]
    fresh.job(name="nightly", sources=sources, seq_len=96, holdout=0.2, train=TRAIN).report("deploy")
    site.faults = [503] * 3
    run = client.create_flow_run_from_deployment(
        client.read_deployment_by_name("headrace-pipeline/nightly").id
    )
    assert ended(client, run).is_failed()

    page, pictures = request.getfixturevalue("page"), Path(os.environ.get("SCREENSHOTS", fresh.folder))
    page.goto(f"{prefect.removesuffix('/api')}/runs/flow-run/{run.id}")
    page.get_by_text("more.jsonl: the server answered 503").last.wait_for()
    page.screenshot(path=pictures / "failed.png")
    page.get_by_role("button", name="Retry").first.click()
    page.get_by_role("dialog").get_by_role("button", name="Retry").click()
    until(lambda: client.read_flow_run(run.id).state.is_completed())
    (account,) = client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": ["nightly-records"]}))
    assert "Parts: 1 built, 1 reused" in account.data
    (curve,) = client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": ["nightly-loss"]}))
    pages = {
        "prepared": (f"runs/flow-run/{account.flow_run_id}", page.get_by_text("Finished in state Completed")),
        "records": (f"artifacts/artifact/{account.id}", page.get_by_role("columnheader", name="Held out")),
        "loss": (f"artifacts/artifact/{curve.id}", page.locator("img[src^='data:image/svg+xml;base64']")),
    }
    for name, (path, expected) in pages.items():
        page.goto(f"{prefect.removesuffix('/api')}/{path}")
        expected.last.wait_for()
        page.screenshot(path=pictures / f"{name}.png")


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


def test_runs_never_overlap_and_one_that_falls_silent_is_marked_crashed_and_continued(client, unattended):
    (silence,) = client.read_automations_by_name("headrace: mark silent runs as crashed")
    usual = silence.model_dump(include={"name", "trigger", "actions"})
    brief = AutomationCore.model_validate(usual | {"trigger": usual["trigger"] | {"within": 10}})
    client.update_automation(silence.id, brief)
    try:
        name = f"headrace-pipeline/{unattended}"
        first, second = (
            client.create_flow_run_from_deployment(client.read_deployment_by_name(name).id) for _ in range(2)
        )
        assert [
            client.set_flow_run_state(run.id, states.Pending()).state.name for run in (first, second)
        ] == ["Pending", "Cancelled"]
        client.set_flow_run_state(first.id, states.Running())
        tag = {"prefect.resource.id": "prefect.tag.headrace", "prefect.resource.role": "tag"}
        emit_event(
            "prefect.flow-run.heartbeat",
            {"prefect.resource.id": f"prefect.flow-run.{first.id}"},
            related=[tag],
        )
        assert ended(client, first).is_crashed()
        (again,) = until(lambda: runs_of(client, name)[2:])
        assert client.set_flow_run_state(again.id, states.Pending()).state.name == "Pending"
    finally:
        client.update_automation(silence.id, AutomationCore.model_validate(usual))


def test_a_failure_and_a_refusal_are_each_sent_once(fresh, site, prefect):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    CustomWebhookNotificationBlock(
        name="team", url=site.url, json_data={"text": "{{subject}}. {{body}}"}
    ).save("team")
    fresh.job(
        sums(30),
        name="told",
        holdout=0.3,
        seq_len=96,
        notify="custom-webhook/team",
        gate={"margin": 9},
        train=TRAIN,
    )
    assert [fresh.report("run", direct=False)["promoted"] for _ in range(2)] == [False, False]
    assert fresh.cli("run", "--set", "train.lr=1e30", direct=False).code == 2
    refusal, failure = (json.loads(each)["text"] for each in site.posted)
    assert refusal.startswith("told: the new model is not promoted. The gate refused it: loss")
    assert failure.startswith("told: the run failed. Training diverged")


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
