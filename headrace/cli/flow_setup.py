"""What a command does before its flow: check the job, and start a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TypedDict

from headrace.cli.flags import JobFlags
from headrace.workspace import Workspace


class FlowParameters(TypedDict):
    """The parameters that every Prefect flow takes. Paths are absolute, as a flow may run in any folder."""

    job: str
    store: str
    overrides: list[str]


def flow_parameters(job: str, workspace: Workspace, flags: JobFlags) -> FlowParameters:
    """Return the parameters with which a Prefect flow opens the same job and store as `workspace`."""
    return {
        "job": str(Path(job).absolute()),
        "store": str(workspace.store.root),
        "overrides": list(flags.overrides),
    }


@contextmanager
def set_up_flow(workspace: Workspace, flags: JobFlags, *, needs_sources: bool = True) -> Iterator[None]:
    """Check the job and, except with `--direct`, provide a Prefect server until the block ends.

    Pass `needs_sources=False` for a flow that starts from a manifest. That skips the checks, because this
    machine may lack the sources.
    """
    if needs_sources:
        workspace.check()  # an error in the job shows now, and not after a server has started

    def resolve_recipes() -> None:
        if needs_sources:
            workspace.resolve_recipes()  # an error in the template shows before any download

    if flags.direct:
        resolve_recipes()
        yield
        return

    from headrace.orchestration.server import prefect_server, refuse_passwords

    def while_server_starts() -> None:
        import_module("headrace.flows.pipeline")
        resolve_recipes()

    refuse_passwords(list(flags.overrides))
    with prefect_server(while_server_starts):
        yield
