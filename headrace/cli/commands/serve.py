"""`headrace serve [JOB...]`: scheduled runs and Prefect's UI on one machine."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated, NoReturn, TypedDict

from cyclopts import Parameter

from headrace.cli.flags import NO_FLAGS, JobFlags, Stdout, as_converter, parse_positive_int
from headrace.errors import HeadraceError
from headrace.strings.urls import redact

if TYPE_CHECKING:
    from headrace.cli.deployments import JobDeployment

_MAX_PORT = 65535
_STOP_GRACE_SECONDS = 20


class ServeResult(TypedDict):
    """What `headrace serve` prints once the server is up."""

    ui: str | None
    """The URL of Prefect's UI."""


def _parse_port(text: str) -> int:
    port = parse_positive_int(text)
    if port > _MAX_PORT:
        raise ValueError(f"there is no port {text}.")
    return port


def serve(
    *job_files: Annotated[str, Parameter(name="JOB", help="The jobs' YAML files.")],
    port: Annotated[
        int | None,
        Parameter(
            converter=as_converter(_parse_port),
            metavar="N",
            help="The server's port. Default: 4200, or else a free one.",
        ),
    ] = None,
    flags: JobFlags = NO_FLAGS,
    stdout: Stdout,
) -> None:
    """Register the jobs' deployments, and execute their flow runs until Ctrl-C or SIGTERM.

    It uses the server in PREFECT_API_URL, or else starts one with the UI and the scheduler.
    """
    from prefect.settings import get_current_settings

    from headrace.cli.deployments import load_deployments, register_for_serving
    from headrace.orchestration.server import prefect_server, private_server

    deployments = load_deployments(job_files, flags)
    settings = get_current_settings()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if settings.api.url:
            stack.enter_context(prefect_server())
            api_url, ui_url = settings.api.url, settings.ui_url
        else:
            api_url = stack.enter_context(private_server(settings.home, port, with_services=True))
            ui_url = api_url.removesuffix("/api")
        register_for_serving(deployments)
        for deployment in deployments:
            job = deployment.job
            print(f"{job.name}: {job.schedule or 'no schedule'}. To run it now:", file=sys.stderr)
            command = f"PREFECT_API_URL={redact(api_url)} prefect deployment run '{deployment.name}'"
            print(f"  {command}", file=sys.stderr)
        result: ServeResult = {"ui": ui_url}
        message = json.dumps(result) if flags.as_json else f"The UI is at {ui_url}. Ctrl-C stops."
        print(message, file=stdout, flush=True)
        _supervise_runner(deployments, api_url)


def _supervise_runner(deployments: list["JobDeployment"], api_url: str) -> NoReturn:
    """Run `headrace.cli.runner` until an interrupt, and then stop it with all the flow runs it started."""
    from headrace.cli.deployments import read_flow_environment
    from headrace.parallel.watchdog import watched_command

    command = watched_command("headrace.cli.runner", grace_seconds=_STOP_GRACE_SECONDS, to_group=True)
    command.append(json.dumps([deployment.parameters for deployment in deployments]))
    environment = {**read_flow_environment(), **os.environ, "PREFECT_API_URL": api_url}
    runner = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=2, start_new_session=True
    )
    try:
        exit_code = runner.wait()
        raise HeadraceError(f"Prefect's runner has ended, with the code {exit_code}.")
    finally:
        try:
            runner.communicate()  # this closes its standard input, which tells the watchdog to stop it
        finally:
            with suppress(ProcessLookupError):
                os.killpg(runner.pid, signal.SIGKILL)
