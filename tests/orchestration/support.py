"""Ways to read what a Prefect server has recorded."""

import time

from prefect.client.schemas.filters import ArtifactFilter, DeploymentFilter, LogFilter

TRAIN = {"steps": 3, "lr": 0.01}
KEEP_ALL = """
from headrace.plugin import Filter

class KeepAll(Filter):
    def filter(self, record):
        return record
"""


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


def artifacts_of(client, key):
    return client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": [key]}))


def events_of(client, resource, **filters):
    """The names of a resource's events, oldest first."""
    query = {"filter": {"resource": {"id": [resource]}, "order": "ASC", **filters}}
    return [each["event"] for each in client.request("POST", "/events/filter", json=query).json()["events"]]


def start(client, name):
    return client.create_flow_run_from_deployment(
        client.read_deployment_by_name(f"headrace-pipeline/{name}").id
    )


def run_here(client, run, flow=None):
    """Carries out a deployment's run in this process, as a worker's would, and returns its state."""
    from prefect.flow_engine import run_flow

    from headrace.flows.pipeline import pipeline

    return run_flow(flow or pipeline, flow_run=run, parameters=run.parameters, return_type="state")
