"""Creates Prefect work pools, deployments and automations for jobs, from the templates in deployments/."""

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

from headrace.cli.flags import JobFlags
from headrace.cli.flow_setup import FlowParameters, flow_parameters
from headrace.errors import HeadraceError, JobError
from headrace.flows.pipeline import pipeline
from headrace.job import Job
from headrace.orchestration.server import refuse_passwords


class PipelineParameters(FlowParameters):
    """The parameters that a deployment passes to the `pipeline` flow."""

    workers: int | None


@dataclass(frozen=True)
class JobDeployment:
    """A job to deploy. Creating one raises `JobError` if Prefect would reject its name or schedule."""

    job: Job
    parameters: PipelineParameters

    def __post_init__(self) -> None:
        if set(self.job.name) & set("/%&><{}"):
            raise JobError(f"name: Prefect allows none of /%&><{{}} in '{self.job.name}'.")
        self.build_schedules()

    @property
    def name(self) -> str:
        """The name of the pipeline's deployment, as FLOW/NAME."""
        return f"{pipeline.name}/{self.job.name}"

    def build_schedules(self) -> list[CronSchedule | IntervalSchedule]:
        """Convert the job's `schedule` into a list of Prefect's, which has one schedule or none."""
        schedule = self.job.schedule
        try:
            if schedule and schedule.cron:
                return [CronSchedule(cron=schedule.cron, timezone=schedule.timezone)]
            if schedule and schedule.every:
                return [IntervalSchedule(interval=schedule.every, timezone=schedule.timezone)]
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")[:200]
            raise JobError(f"{self.job.name}: schedule: {cause}") from None
        return []

    def to_runner_deployment(self) -> RunnerDeployment:
        """Return the pipeline's deployment for `headrace serve`: it has no work pool, and trains itself."""
        template = _read_template("prefect.yaml", {})["deployments"][0]
        deployment = pipeline.to_deployment(
            self.job.name,
            schedules=self.build_schedules(),
            parameters=dict(self.parameters),
            tags=template["tags"],
            concurrency_limit=ConcurrencyLimitConfig(**template["concurrency_limit"]),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        assert isinstance(deployment, RunnerDeployment)
        return deployment


def load_deployments(job_files: Sequence[str], flags: JobFlags) -> list[JobDeployment]:
    """Load each job and open its store. Raises `JobError` if two jobs have the same name."""
    refuse_passwords(list(flags.overrides))
    deployments: list[JobDeployment] = []
    for file in job_files:
        with flags.open_workspace(file) as workspace:
            job = workspace.job
            if any(job.name == other.job.name for other in deployments):
                raise JobError(f"{file}: another job is also named '{job.name}'. Give each a `name`.")
            parameters = flow_parameters(file, workspace, flags)
            deployments.append(JobDeployment(job, {**parameters, "workers": flags.workers}))
    return deployments


def deploy_to_pools(deployments: Sequence[JobDeployment], pools: Mapping[str, str]) -> None:
    """Create the work pools, and each job's two deployments and automations. A second call updates them.

    `pools` gives the names to use in place of the templates' `cpu` and `gpu`. Existing pools stay unchanged.
    """
    _create_work_pools(pools)
    _run_prefect_deploy([spec for deployment in deployments for spec in _build_specs(deployment, pools)])
    with get_client(sync_client=True) as client:
        for deployment in deployments:
            create_automations(deployment.job.name, client.read_deployment_by_name(deployment.name).id)


def create_automations(job_name: str, deployment_id: UUID) -> None:
    """Create the automations of a job's pipeline deployment, or update those that exist."""
    substitutions = {"$pipeline": str(deployment_id), "$name": job_name}
    with get_client(sync_client=True) as client:
        for spec in _read_template("automations.yaml", substitutions):
            automation = AutomationCore.model_validate(spec)
            if existing := client.read_automations_by_name(automation.name):
                client.update_automation(existing[0].id, automation)
            else:
                client.create_automation(automation)


def _create_work_pools(pools: Mapping[str, str]) -> None:
    with get_client(sync_client=True) as client:
        for spec in _read_template("pools.yaml", {}):
            spec["name"] = pools[spec["name"]]
            job_template = ProcessWorker.get_default_base_job_template()
            try:
                client.create_work_pool(WorkPoolCreate(**spec, base_job_template=job_template))
            except ObjectAlreadyExists:
                continue


def _build_specs(deployment: JobDeployment, pools: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return a job's two entries in `prefect.yaml`: the pipeline, and the training that it hands off."""
    substitutions = {
        "{{ $HEADRACE_NAME }}": deployment.job.name,
        "{{ $HEADRACE_JOB }}": deployment.parameters["job"],
        "{{ $HEADRACE_STORE }}": deployment.parameters["store"],
    }
    pipeline_spec, train_spec = _read_template("prefect.yaml", substitutions)["deployments"]
    pipeline_spec["parameters"] |= deployment.parameters
    pipeline_spec["schedules"] = [
        schedule.model_dump(mode="json", exclude_none=True) for schedule in deployment.build_schedules()
    ]
    for spec in (pipeline_spec, train_spec):
        spec["work_pool"]["name"] = pools[spec["work_pool"]["name"]]
    return [pipeline_spec, train_spec]


def _run_prefect_deploy(specs: list[dict[str, Any]]) -> None:
    """Run `prefect deploy --all` on a temporary `prefect.yaml` that lists these deployments."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prefect.yaml").write_text(yaml.safe_dump({"pull": [], "deployments": specs}))
        environment = os.environ | {"PREFECT_API_URL": str(get_current_settings().api.url)}
        command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
        process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise HeadraceError(f"`prefect deploy` failed:\n{(process.stdout + process.stderr)[-2000:]}")


def _read_template(name: str, substitutions: Mapping[str, str]) -> Any:
    """Read a YAML file of deployments/, and replace placeholders in its strings.

    The values go in after parsing, escaped as JSON, so that none can change the structure.
    """
    text = json.dumps(yaml.safe_load((files("headrace") / "deployments" / name).read_text()))
    for placeholder, value in substitutions.items():
        text = text.replace(placeholder, json.dumps(value)[1:-1])
    return json.loads(text)
