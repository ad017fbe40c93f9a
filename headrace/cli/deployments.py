"""Creates what the files in deployments/ describe, for a user's own jobs."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any
from uuid import UUID

import yaml
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import ConcurrencyLimitConfig
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectAlreadyExists
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from headrace.errors import HeadraceError, JobError
from headrace.flows.pipeline import pipeline
from headrace.job import Job


@dataclass(frozen=True)
class Deployed:
    job: Job
    parameters: dict[str, Any]
    """Those of its pipeline."""

    def __post_init__(self) -> None:
        if set(self.job.name) & set("/%&><{}"):
            raise JobError(f"name: Prefect allows none of /%&><{{}} in '{self.job.name}'.")
        self.schedules()

    def schedules(self) -> list[CronSchedule | IntervalSchedule]:
        given = self.job.schedule
        try:
            if given and given.cron:
                return [CronSchedule(cron=given.cron, timezone=given.timezone)]
            return (
                [IntervalSchedule(interval=given.every, timezone=given.timezone)]
                if given and given.every
                else []
            )
        except ValidationError as error:
            raise JobError(
                f"{self.job.name}: schedule: {error.errors()[0]['msg'].removeprefix('Value error, ')[:200]}"
            ) from None


def deploy(jobs: Sequence[Deployed], pools: Mapping[str, str]) -> None:
    """`pools` gives the names to use for `cpu` and `gpu`. Doing it again updates the deployments."""
    with get_client(sync_client=True) as client:
        for pool in _read("pools.yaml", {}):
            template = ProcessWorker.get_default_base_job_template()
            try:
                client.create_work_pool(
                    WorkPoolCreate(**pool | {"name": pools[pool["name"]]}, base_job_template=template)
                )
            except ObjectAlreadyExists:
                continue
    deployments = []
    for each in jobs:
        values = {"NAME": each.job.name, "JOB": each.parameters["job"], "STORE": each.parameters["store"]}
        whole, training = _read("prefect.yaml", {f"{{{{ $HEADRACE_{k} }}}}": v for k, v in values.items()})[
            "deployments"
        ]
        whole["parameters"] |= each.parameters
        whole["schedules"] = [
            schedule.model_dump(mode="json", exclude_none=True) for schedule in each.schedules()
        ]
        deployments += [
            one | {"work_pool": one["work_pool"] | {"name": pools[one["work_pool"]["name"]]}}
            for one in (whole, training)
        ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prefect.yaml").write_text(yaml.safe_dump({"pull": [], "deployments": deployments}))
        environment = os.environ | {"PREFECT_API_URL": str(get_current_settings().api.url)}
        command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise HeadraceError(f"`prefect deploy` failed:\n{(done.stdout + done.stderr)[-2000:]}")
    with get_client(sync_client=True) as client:
        for each in jobs:
            automate(each.job.name, client.read_deployment_by_name(f"{pipeline.name}/{each.job.name}").id)


def served(each: Deployed) -> RunnerDeployment:
    """The pipeline's deployment with no pool: whoever serves it runs all of it."""
    described = _read("prefect.yaml", {})["deployments"][0]
    deployment = pipeline.to_deployment(
        each.job.name,
        schedules=each.schedules(),
        parameters=each.parameters,
        tags=described["tags"],
        concurrency_limit=ConcurrencyLimitConfig(**described["concurrency_limit"]),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    assert isinstance(deployment, RunnerDeployment)
    return deployment


def automate(name: str, deployment: UUID) -> None:
    with get_client(sync_client=True) as client:
        for values in _read("automations.yaml", {"$pipeline": str(deployment), "$name": name}):
            automation = AutomationCore.model_validate(values)
            if existing := client.read_automations_by_name(automation.name):
                client.update_automation(existing[0].id, automation)
            else:
                client.create_automation(automation)


def _read(name: str, values: Mapping[str, str]) -> Any:
    """Values are put in after parsing, so none can change the structure."""
    text = json.dumps(yaml.safe_load((files("headrace") / "deployments" / name).read_text()))
    for place, value in values.items():
        text = text.replace(place, json.dumps(value)[1:-1])
    return json.loads(text)
