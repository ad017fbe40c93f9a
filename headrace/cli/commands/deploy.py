"""`headrace deploy JOB...`: jobs as deployments on a team's Prefect server."""

import json
from typing import Annotated, TextIO, TypedDict

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFlags, Stdout
from headrace.errors import JobError


class DeployResult(TypedDict):
    """The result of `headrace deploy`."""

    deployments: list[str]
    """The pipeline deployment of each job, as FLOW/NAME."""
    pools: dict[str, str]
    """The names of the work pools, under `cpu` and `gpu`."""


def deploy(
    *job_files: Annotated[str, Parameter(name="JOB", required=True, help="The jobs' YAML files.")],
    cpu_pool: Annotated[
        str, Parameter(metavar="NAME", help="The work pool for preparation. Default: cpu.")
    ] = "cpu",
    gpu_pool: Annotated[
        str, Parameter(metavar="NAME", help="The work pool for training. Default: gpu.")
    ] = "gpu",
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Create or update the jobs' deployments on the server in PREFECT_API_URL, and say how to run them."""
    from prefect.settings import get_current_settings

    from headrace.cli.deployments import deploy_to_pools, load_deployments
    from headrace.orchestration.server import prefect_server

    deployments = load_deployments(job_files, flags)
    pools = {"cpu": cpu_pool, "gpu": gpu_pool}
    if not get_current_settings().api.url:
        raise JobError("Set PREFECT_API_URL to your team's server. For one machine, use `headrace serve`.")
    with prefect_server():
        deploy_to_pools(deployments, pools)
    result: DeployResult = {"deployments": [deployment.name for deployment in deployments], "pools": pools}
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, stdout)


def _print_result(result: DeployResult, stdout: TextIO) -> None:
    lines = [
        "Start a worker for each pool, on machines that see the job files and the store:",
        *(f"  prefect worker start --pool {pool}" for pool in dict.fromkeys(result["pools"].values())),
        "To run a job now:",
        *(f"  prefect deployment run '{name}'" for name in result["deployments"]),
    ]
    print("\n".join(lines), file=stdout)
