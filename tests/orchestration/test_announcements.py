"""What a flow run tells of itself: its events, its notifications and its loss curve."""

import json
import os
import subprocess
import sys
import uuid

import pytest
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.blocks.system import Secret
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.events.schemas.automations import AutomationCore

from headrace.orchestration import server
from headrace.store.paths import hold_lock
from tests.http_server import Site
from tests.orchestration.support import TRAIN, artifacts_of, events_of, run_here, start, until
from tests.support import sums
from tests.training.runs import during_step


@pytest.fixture
def told(fresh, site, prefect):
    """Writes a job that has a notification block. `told.messages()` takes those that it has been sent."""
    name = f"n{uuid.uuid4().hex[:8]}"
    CustomWebhookNotificationBlock(name=name, url=site.url, json_data={"text": "{{subject}}. {{body}}"}).save(
        name
    )

    def job(count=30, events=None, **keys):
        notify = {"block": f"custom-webhook/{name}", "events": events} if events else f"custom-webhook/{name}"
        return fresh.job(sums(count), name=name, holdout=0.3, seq_len=96, notify=notify, train=TRAIN, **keys)

    def messages():
        sent, site.posted[:] = site.posted[:], []
        return [json.loads(each)["text"].removeprefix(f"{name}: ") for each in sent]

    job.name, job.messages = name, messages
    return job


def test_a_failure_and_a_refusal_are_each_sent_once(told, client):
    job = told(gate={"margin": 9})
    assert [job.report("run", direct=False)["outcome"] for _ in range(2)] == ["refused", "unchanged"]
    assert job.cli("train", "--no-promote", "--set", "gate=false", direct=False).code == 0
    assert job.cli("run", "--set", "train.lr=1e30", direct=False).code == 2
    refusal, failure = told.messages()
    assert refusal.startswith("the new model is not promoted. The gate refused it: loss")
    assert failure.startswith("the run failed. Training diverged")
    linked = client.read_flow_run(refusal.rpartition("/")[2])
    assert (linked.state.name, linked.parent_task_run_id) == ("Refused", None)


def test_an_automation_can_follow_promotions_alarms_exports_and_rollbacks(told, client, monkeypatch):
    monkeypatch.setenv("KEY", "a signing key")
    with Site() as serving:
        export = [{"use": "webhook", "url": serving.url, "secret": "${env:KEY}"}]
        events = ["promoted", "rolled-back", "export-failed"]
        told(gate=False).report("run")
        trigger = {"expect": ["headrace.rolled-back"], "match": {"prefect.resource.name": told.name}}
        block = CustomWebhookNotificationBlock.load(told.name)._block_document_id
        action = {
            "type": "send-notification",
            "block_document_id": block,
            "subject": "Auto",
            "body": "{{ event.payload.run }}",
        }
        trigger |= {"type": "event", "posture": "Reactive"}
        client.create_automation(AutomationCore(name=told.name, trigger=trigger, actions=[action]))

        job, serving.post_faults = told(120, events, gate=False, export=export), [503] * 4
        assert "answers 503" in job.report("run", direct=False)["exports"][0]["error"]
        promoted, failed = told.messages()
        assert promoted.startswith("the new model is promoted, on unusual data")
        assert failed.startswith("an export failed. The export webhook has failed")
        rollback = job.report("promote", direct=False)
        assert (rollback["exports"][0]["error"], len(serving.posted)) == (None, 5)

    expected = ["data-alarm", "promoted", "export-failed", "rolled-back", "exported"]
    until(lambda: events_of(client, f"headrace.job.{told.name}") == [f"headrace.{each}" for each in expected])
    received = []
    until(lambda: received.extend(told.messages()) or len(received) == 2)
    assert sorted(each.partition(". ")[0] for each in received) == ["Auto", "the model is rolled back"]
    assert all(rollback["run"] in each for each in received)


def test_a_rollback_is_exported_though_the_server_is_down(fresh):
    from prefect.settings import temporary_settings

    fresh.job(sums(9), train={"steps": 1}, export=[{"use": "copy", "path": "served"}])
    first, _ = (fresh.report("run", "--set", f"seed={seed}")["exports"][0]["path"] for seed in range(2))
    with temporary_settings({"api.url": f"http://127.0.0.1:{server.free_port()}/api"}):
        assert fresh.report("promote", direct=False)["exports"][0]["path"] == first


def test_a_skipped_run_and_a_job_file_that_no_longer_parses_are_told(told, client):
    job = told()
    job.report("deploy", "--cpu-pool", "idle")
    with hold_lock(job.store / "jobs" / told.name / "lock"):
        skipped = [run_here(client, start(client, told.name)) for _ in range(2)]
    assert [(state.name, state.is_cancelled()) for state in skipped] == [("Skipped", True)] * 2
    job.file.write_text("kind: [chat\n")
    assert run_here(client, start(client, told.name)).is_failed()
    skip, failure = told.messages()
    assert skip.startswith("a run was skipped. An earlier run of this job is still at work")
    assert failure.startswith(f"the run failed. {job.file}:2: not valid YAML")


@pytest.mark.parametrize("command", ["serve", "deploy"])
def test_the_block_must_exist_and_be_able_to_notify(fresh, prefect, command):
    Secret(value="x").save("mute", overwrite=True)
    assert "has no block slack-webhook/none" in fresh.job(sums(1), notify="slack-webhook/none").refusal(
        command
    )
    assert "cannot send notifications" in fresh.job(sums(1), notify="secret/mute").refusal(command)


def test_the_loss_curve_is_on_the_top_run_during_training_and_completed_is_still_emitted(
    told, client, monkeypatch
):
    from headrace.flows.pipeline import pipeline

    job, drawn = told(), []
    monkeypatch.setattr("headrace.orchestration.loss_curve._MIN_SECONDS", 0.1)
    during_step(
        monkeypatch, 2, lambda: drawn.extend(until(lambda: artifacts_of(client, f"{told.name}-loss")))
    )
    state = pipeline(str(job.file), str(job.store), workers=1, return_state=True)
    run = state.state_details.flow_run_id
    (final,) = artifacts_of(client, f"{told.name}-loss")
    assert (drawn[0].id, drawn[0].flow_run_id, drawn[0].data != final.data) == (final.id, run, True)
    assert state.result()["outcome"] == "promoted"
    names = {"prefect.flow-run.Promoted", "prefect.flow-run.Completed"}
    until(lambda: names <= set(events_of(client, f"prefect.flow-run.{run}")))


SLOW = """
import pathlib, time
from headrace.plugin import Filter
here = pathlib.Path(__file__).parent

class Wait(Filter):
    def filter(self, record):
        while (here / "armed").exists():
            time.sleep(0.1)
        return record
"""


def test_after_a_kill_the_next_run_leaves_nothing_running(told, client, prefect):
    job = told(filters=["slow:Wait"])
    job.write("slow.py", SLOW)
    armed, running = job.write("armed", ""), {"type": {"any_": ["RUNNING"]}}

    def flows():
        return client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"like_": told.name}, state=running))

    def tasks():
        chosen = {
            "task_run_filter": TaskRunFilter(state=running),
            "flow_run_filter": FlowRunFilter(name={"like_": told.name}),
        }
        return [task.name for task in client.read_task_runs(**chosen)]

    command = [sys.executable, "-m", "headrace", *job.arguments("run", "--workers", 1)]
    with subprocess.Popen(command, env=os.environ | {"PREFECT_API_URL": prefect}) as process:
        until(lambda: "filter data.jsonl" in tasks())
        process.kill()
    left = flows()
    armed.unlink()
    assert job.report("run", direct=False)["promoted"]
    assert [client.read_flow_run(run.id).state.name for run in left] == ["Crashed"] * 2
    until(lambda: not tasks())
