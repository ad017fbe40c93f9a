"""`headrace deploy JOB...`: jobs as deployments on a team's Prefect server."""

import json
from typing import Annotated, TextIO, TypedDict

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFlags, Stdout
from headrace.errors import JobError
from headrace.strings.escape import escape_control_chars

_MAX_FILES_SHOWN = 12


class DeployResult(TypedDict):
    """The result of `headrace deploy`."""

    deployments: list[str]
    """The pipeline deployment of each job, as FLOW/NAME."""
    pools: dict[str, str]
    """The names of the work pools, under `cpu` and `gpu`."""
    files: dict[str, list[str]]
    """The files that each of `deployments` carries, for the workers that cannot see the job's folder."""


def deploy(
    *job_files: Annotated[str, Parameter(name="JOB", required=True, help="The jobs' YAML files.")],
    cpu_pool: Annotated[
        str | None, Parameter(metavar="NAME", help="The work pool for preparation. Default: cpu.")
    ] = None,
    gpu_pool: Annotated[
        str | None, Parameter(metavar="NAME", help="The work pool for training. Default: gpu.")
    ] = None,
    pools_file: Annotated[
        str | None,
        Parameter(
            name="--pools",
            metavar="FILE",
            help="A YAML file with each pool's type, image, resources and env.",
        ),
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Create or update the jobs' deployments on the server in PREFECT_API_URL, and say how to run them."""
    from prefect.settings import get_current_settings

    from headrace.cli.deployments import load_deployments
    from headrace.cli.pool_deployments import deploy_to_pools
    from headrace.cli.pools import load_pools
    from headrace.orchestration.server import prefect_server

    deployments = load_deployments(job_files, flags)
    pools = load_pools(pools_file, {"cpu": cpu_pool, "gpu": gpu_pool})
    if not get_current_settings().api.url:
        raise JobError("Set PREFECT_API_URL to your team's server. For one machine, use `headrace serve`.")
    with prefect_server():
        carried = deploy_to_pools(deployments, pools)
    names = {role: str(pool.name) for role, pool in pools.items()}
    result: DeployResult = {"deployments": list(carried), "pools": names, "files": carried}
    if flags.as_json:
        print(json.dumps(result), file=stdout)
    else:
        _print_result(result, stdout)


def _print_result(result: DeployResult, stdout: TextIO) -> None:
    lines = [
        *(f"{name} carries {_list_files(files)}." for name, files in result["files"].items()),
        "Start a worker for each pool, where it can reach the store:",
        *(f"  prefect worker start --pool {pool}" for pool in dict.fromkeys(result["pools"].values())),
        "To run a job now:",
        *(f"  prefect deployment run '{name}'" for name in result["deployments"]),
    ]
    print(escape_control_chars("\n".join(lines)), file=stdout)


def _list_files(files: list[str]) -> str:
    more = f" and {len(files) - _MAX_FILES_SHOWN:,} more files" if len(files) > _MAX_FILES_SHOWN else ""
    return ", ".join(files[:_MAX_FILES_SHOWN]) + more or "no file"
