"""`headrace serve` and `headrace deploy`: jobs as Prefect deployments."""

import json
import os
import signal
import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TextIO

from prefect.settings import get_current_settings

from headrace.cli import deployments
from headrace.cli.deployments import Deployed
from headrace.errors import HeadraceError, JobError
from headrace.orchestration import server
from headrace.parallel.watchdog import watched_command
from headrace.strings.urls import redact
from headrace.workspace import open_workspace

_STOP_SECONDS = 20


def deploy(arguments: Namespace, output: TextIO) -> None:
    jobs, pools = _jobs(arguments), {"cpu": arguments.cpu_pool, "gpu": arguments.gpu_pool}
    if not get_current_settings().api.url:
        raise JobError("Set PREFECT_API_URL to your team's server. For one machine, use `headrace serve`.")
    with server.prefect_server():
        deployments.deploy(jobs, pools)
    names = [f"headrace-pipeline/{each.job.name}" for each in jobs]
    if arguments.json:
        print(json.dumps({"deployments": names, "pools": pools}), file=output)
        return
    print("Start a worker for each pool, on machines that see the job files and the store:", file=output)
    print(
        *(f"  prefect worker start --pool {pool}" for pool in dict.fromkeys(pools.values())),
        sep="\n",
        file=output,
    )
    print(
        "To run a job now:", *(f"  prefect deployment run '{name}'" for name in names), sep="\n", file=output
    )


def serve(arguments: Namespace, output: TextIO) -> None:
    jobs, settings = _jobs(arguments), get_current_settings()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        if settings.api.url:
            running.enter_context(server.prefect_server())
            api, ui = settings.api.url, settings.ui_url
        else:
            api = running.enter_context(server.private_server(settings.home, arguments.port, whole=True))
            ui = api.removesuffix("/api")
        for each in jobs:
            deployments.automate(each.job.name, deployments.served(each).apply(_sync=True))  # type: ignore[call-arg,arg-type]
            when = each.job.schedule or "no schedule"
            print(f"{each.job.name}: {when}. To run it now:", file=sys.stderr)
            print(
                f"  PREFECT_API_URL={redact(api)} prefect deployment run 'headrace-pipeline/{each.job.name}'",
                file=sys.stderr,
            )
        print(
            json.dumps({"ui": ui}) if arguments.json else f"The UI is at {ui}. Ctrl-C stops.",
            file=output,
            flush=True,
        )
        _run(jobs, api)


def _run(jobs: list[Deployed], api: str) -> None:
    command = watched_command("headrace.cli.runner", grace_seconds=_STOP_SECONDS, group=True)
    command.append(json.dumps([each.parameters for each in jobs]))
    environment = os.environ | {"PREFECT_API_URL": api}
    runner = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=2, start_new_session=True
    )
    try:
        raise HeadraceError(f"Prefect's runner has ended, with the code {runner.wait()}.")
    finally:
        try:
            runner.communicate()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(runner.pid, signal.SIGKILL)


def _jobs(arguments: Namespace) -> list[Deployed]:
    jobs: list[Deployed] = []
    server.refuse_passwords(arguments.set)
    for file in arguments.jobs:
        with open_workspace(file, arguments.store, arguments.set) as workspace:
            if any(workspace.job.name == other.job.name for other in jobs):
                raise JobError(
                    f"{file}: another job is also named '{workspace.job.name}'. Give each a `name`."
                )
            places = {"job": str(Path(file).absolute()), "store": str(workspace.store.root)}
            jobs.append(
                Deployed(workspace.job, places | {"overrides": arguments.set, "workers": arguments.workers})
            )
    return jobs
