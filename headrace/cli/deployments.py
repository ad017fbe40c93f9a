"""A job as a Prefect deployment with its automations, from the templates in deployments/."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any
from uuid import UUID

import yaml
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.events.schemas.automations import AutomationCore
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from headrace.cli.flags import JobFlags
from headrace.cli.flow_setup import FlowParameters, flow_parameters
from headrace.errors import JobError
from headrace.flows.pipeline import pipeline
from headrace.job import Job
from headrace.orchestration.notifications import check_block
from headrace.orchestration.server import refuse_passwords


class PipelineParameters(FlowParameters):
    """The parameters that a deployment passes to the `pipeline` flow."""

    workers: int | None
    notify: str | None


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
        template = read_template("prefect.yaml", {})["deployments"][0]
        deployment = pipeline.to_deployment(
            self.job.name,
            schedules=self.build_schedules(),
            parameters=dict(self.parameters),
            tags=template["tags"],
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
            block = job.notify.block if job.notify else None
            deployments.append(JobDeployment(job, {**parameters, "workers": flags.workers, "notify": block}))
    return deployments


def register_for_serving(deployments: Sequence[JobDeployment]) -> None:
    """Create or update each job's one deployment for `headrace serve`, and its automations."""
    for deployment in deployments:
        check_block(deployment.job)
    with get_client(sync_client=True) as client:
        for deployment in deployments:
            deployment_id: Any = deployment.to_runner_deployment().apply(_sync=True)  # type: ignore[call-arg]
            remove_concurrency_limit(client, deployment_id)
            create_automations(deployment.job.name, deployment_id)


def read_flow_environment() -> dict[str, str]:
    """Return the environment variables that a deployment's flow run gets by default."""
    return dict(read_template("prefect.yaml", {})["deployments"][0]["work_pool"]["job_variables"]["env"])


def create_automations(job_name: str, deployment_id: UUID) -> None:
    """Create the automations of a job's pipeline deployment, or update those that exist."""
    substitutions = {"$pipeline": str(deployment_id), "$name": job_name}
    with get_client(sync_client=True) as client:
        for spec in read_template("automations.yaml", substitutions):
            automation = AutomationCore.model_validate(spec)
            if existing := client.read_automations_by_name(automation.name):
                client.update_automation(existing[0].id, automation)
            else:
                client.create_automation(automation)


def remove_concurrency_limit(client: SyncPrefectClient, deployment_id: UUID) -> None:
    """Remove the limit that release 0.1.0 set. deployments/prefect.yaml says why."""
    if client.read_deployment(deployment_id).global_concurrency_limit:
        client.update_deployment(
            deployment_id, DeploymentUpdate(concurrency_limit=None, concurrency_options=None)
        )


def read_template(name: str, substitutions: Mapping[str, str]) -> Any:
    """Read a YAML file of deployments/, and replace placeholders in its strings.

    The values go in after parsing, escaped as JSON, so that none can change the structure.
    """
    text = json.dumps(yaml.safe_load((files("headrace") / "deployments" / name).read_text()))
    for placeholder, value in substitutions.items():
        text = text.replace(placeholder, json.dumps(value)[1:-1])
    return json.loads(text)
