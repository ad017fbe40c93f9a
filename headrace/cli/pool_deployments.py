"""Deploys jobs to work pools: each one's two deployments, with their job variables and their files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError

from headrace.cli.deployments import (
    JobDeployment,
    create_automations,
    read_flow_environment,
    read_template,
    remove_concurrency_limit,
)
from headrace.cli.pools import (
    Pool,
    add_default_env,
    build_variables,
    find_work_pool,
    list_env_names,
    merge_variables,
)
from headrace.errors import HeadraceError, JobError
from headrace.flows.pipeline import pipeline, train
from headrace.job import Job
from headrace.job.carried import save_copy
from headrace.job.named_files import MAX_BYTES, can_be_carried, find_named_files
from headrace.orchestration.notifications import check_block
from headrace.store.paths import to_store_path
from headrace.strings.references import conceal_values
from headrace.strings.urls import scheme

log = logging.getLogger(__name__)


def deploy_to_pools(deployments: Sequence[JobDeployment], pools: Mapping[str, Pool]) -> dict[str, list[str]]:
    """Create the work pools, and each job's two deployments and automations. A second call updates them.

    Existing pools stay unchanged. Nothing is changed until all is checked. Return the files that each
    pipeline's deployment carries.
    """
    with get_client(sync_client=True) as client:
        work_pools = {role: find_work_pool(client, role, pool) for role, pool in pools.items()}
        variables = {role: build_variables(pool, work_pools[role]) for role, pool in pools.items()}
        for deployment in deployments:
            check_block(deployment.job)
            for role, spec in _build_specs(deployment).items():
                _check_container_pool(
                    deployment, work_pools[role], _find_variables(client, spec, variables[role])
                )
        for work_pool in {each.name: each for each in work_pools.values()}.values():
            if isinstance(work_pool, WorkPoolCreate):
                client.create_work_pool(work_pool)

        carried = {}
        for deployment in deployments:
            copy, carried[deployment.name] = _carry_files(deployment)
            ids = {}
            for role, spec in reversed(_build_specs(deployment).items()):  # a pipeline needs its training
                spec["parameters"]["files"] = copy
                job_variables = _find_variables(client, spec, variables[role])
                _tell_of_kept_variables(spec, job_variables, variables[role])
                ids[role] = _save_deployment(client, spec, work_pools[role].name, job_variables)
            create_automations(deployment.job.name, ids["cpu"])
    return carried


def _build_specs(deployment: JobDeployment) -> dict[str, dict[str, Any]]:
    """Return a job's entries in `prefect.yaml` by pool: the pipeline, and the training that it hands off."""
    substitutions = {
        "{{ $HEADRACE_NAME }}": deployment.job.name,
        "{{ $HEADRACE_JOB }}": deployment.parameters["job"],
        "{{ $HEADRACE_STORE }}": deployment.parameters["store"],
    }
    pipeline_spec, train_spec = read_template("prefect.yaml", substitutions)["deployments"]
    pipeline_spec["parameters"] |= deployment.parameters
    return {
        "cpu": pipeline_spec | {"flow": pipeline, "schedules": deployment.build_schedules()},
        "gpu": train_spec | {"flow": train, "schedules": []},
    }


def _find_variables(
    client: SyncPrefectClient, spec: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a deployment's job variables: our defaults, then those that it has, then the pools file's."""
    try:
        existing = client.read_deployment_by_name(f"{spec['flow'].name}/{spec['name']}").job_variables
    except ObjectNotFound:
        existing = {}
    return merge_variables(add_default_env(existing, read_flow_environment()), given)


def _tell_of_kept_variables(
    spec: Mapping[str, Any], variables: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    names = list_env_names(variables)
    kept = [name for name in variables if name not in given]
    kept += [
        f"env.{name}" for name in names if name not in given["env"] and name not in read_flow_environment()
    ]
    if kept:
        log.info("%s/%s keeps these job variables: %s.", spec["flow"].name, spec["name"], ", ".join(kept))


def _check_container_pool(
    deployment: JobDeployment, pool: WorkPool | WorkPoolCreate, variables: Mapping[str, Any]
) -> None:
    """Raise `JobError` unless a run that starts in an empty container would find all that it needs."""
    if pool.type == "process":
        return
    where = f"The {pool.type} pool '{pool.name}' starts each run in a new container"
    store = deployment.parameters["store"]
    if not scheme(store):
        raise JobError(f"{where}, so what it writes to {store} would be lost. Give --store s3://BUCKET/PATH.")
    image = pool.base_job_template.get("variables", {}).get("properties", {}).get("image")
    if image is not None and not (variables.get("image") or image.get("default")):
        raise JobError(f"{where}, and has no image with Headrace. Give its `image` in the file of --pools.")
    if not can_be_carried(deployment.job):
        raise JobError(f"{where}, which needs a copy of the job file. {_describe_secret(deployment.job)}")


def _describe_secret(job: Job) -> str:
    return (
        f"{job.file} holds a secret, so it is not copied to the store. Use ${{env:NAME}} or ${{secret:NAME}}."
    )


def _carry_files(deployment: JobDeployment) -> tuple[str | None, list[str]]:
    """Store a copy of the job's files, and return its name and theirs."""
    job = deployment.job
    if not can_be_carried(job):
        log.warning("%s Until then, workers must see that file.", _describe_secret(job))
        return None, []
    named = find_named_files(job)
    if named.left_out:
        log.warning(
            f"{job.name}: workers must see the job's folder, or have these at the same paths: "
            f"{', '.join(named.left_out)}. A deployment carries only paths within that folder, of up to "
            f"{MAX_BYTES >> 20} MiB each."
        )
    if job.raw_filters and find_named_files(replace(job, filters=())).sources:
        log.warning(
            f"{job.name}: its sources are redacted, so no copy of them is carried. Workers must see them."
        )
    if named.destinations:
        log.warning(
            f"{job.name}: a worker that cannot see {job.folder} will refuse to export to "
            f"{', '.join(named.destinations)}. Give a URL or an absolute path."
        )
    if named.sources:
        log.warning(
            f"{job.name}: a worker that cannot see {job.folder} gets {', '.join(named.sources)} as of "
            "now, until you deploy again. Keep data that grows in an object store."
        )
    copy = save_copy(to_store_path(deployment.parameters["store"]), job.folder, named.files)
    return copy, conceal_values(list(named.files))


def _save_deployment(
    client: SyncPrefectClient, spec: Mapping[str, Any], pool: str, variables: dict[str, Any]
) -> UUID:
    """Create or replace a deployment. `prefect deploy` would store the values of its Secret blocks."""
    flow = spec["flow"]
    try:
        deployment_id = client.create_deployment(
            client.create_flow_from_name(flow.name),
            spec["name"],
            schedules=[DeploymentScheduleCreate(schedule=schedule) for schedule in spec["schedules"]],
            parameters=spec["parameters"],
            parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
            description=flow.description,
            tags=spec["tags"],
            entrypoint=spec["entrypoint"],
            pull_steps=[],
            work_pool_name=pool,
            job_variables=variables,
        )
    except PrefectHTTPStatusError as error:
        raise HeadraceError(
            f"Prefect refuses {flow.name}/{spec['name']}: {error.response.text[:2000]}"
        ) from None
    remove_concurrency_limit(client, deployment_id)
    return deployment_id
