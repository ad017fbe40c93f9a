"""The program of Prefect's runner, which `headrace serve` starts in a process group of its own."""

import asyncio
import json
import sys

from prefect.runner import Runner

from headrace.cli.deployments import JobDeployment
from headrace.job.file import load_job


def main(parameters_json: str) -> None:
    """Serve one deployment for each set of pipeline parameters in the JSON list, until stopped."""
    runner = Runner("headrace")
    for parameters in json.loads(parameters_json):
        job = load_job(parameters["job"], parameters["overrides"])
        runner.add_deployment(JobDeployment(job, parameters).to_runner_deployment())
    asyncio.run(runner.start())


if __name__ == "__main__":
    main(sys.argv[1])
