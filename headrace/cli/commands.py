"""One function for each command."""

import json
import logging
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from headrace.cli import generation, samples, summary, upkeep
from headrace.cli.summary import Report
from headrace.cli.trace import trace as find_trace
from headrace.errors import HeadraceError, JobError
from headrace.flows.evaluate import evaluate_job
from headrace.flows.prepare import prepare_job
from headrace.flows.run import run_job
from headrace.flows.train import train_job
from headrace.job.file import load_job
from headrace.models.resolve import find_model
from headrace.plugin.registry import GROUPS, list_installed
from headrace.reports.results import prepare_result
from headrace.runs.run import UnfinishedRun, last_manifest
from headrace.steps.select import PreparedData
from headrace.store.paths import to_store_path
from headrace.strings.escape import escape_control_chars
from headrace.strings.urls import scheme
from headrace.training.launch import launch
from headrace.workspace import Workspace, open_workspace

log = logging.getLogger(__name__)


def init(arguments: Namespace, output: TextIO) -> None:
    from headrace.cli.init import draft

    wishes = draft.InitOptions(
        **{each.name: getattr(arguments, each.name) for each in fields(draft.InitOptions)}
    )
    report = draft.init(arguments.paths, arguments.out, wishes)
    summary.show(arguments, output, report, lambda: summary.write_draft(report, arguments.out, output))


def inspect(arguments: Namespace, output: TextIO) -> None:
    if not arguments.all:  # a pool would take longer to start than the first parts do to build
        arguments.workers = arguments.workers or 1
    with _workspace(arguments) as workspace:
        workspace.check()
        workspace.resolve_recipes()  # an error in the template shows before any download
        found = samples.first(workspace, None if arguments.all else arguments.limit)
        found = samples.saved(found, arguments.write) if arguments.write else found
        (samples.write_json if arguments.json else samples.write_text)(found, output)


def prepare(arguments: Namespace, output: TextIO) -> None:
    _run(arguments, output, "prepare", prepare_job)


def run(arguments: Namespace, output: TextIO) -> None:
    _run(arguments, output, "pipeline", run_job)


def train(arguments: Namespace, output: TextIO) -> None:
    with _workspace(arguments) as workspace:
        manifest = to_store_path(arguments.manifest) if arguments.manifest else last_manifest(workspace)
        prepared = prepare_result(PreparedData(manifest))
    _run(
        arguments,
        output,
        "train",
        lambda w: train_job(w, manifest),
        prepared,
        manifest=str(manifest),
    )


def join(arguments: Namespace, output: TextIO) -> None:
    job = load_job(arguments.job, arguments.set)
    if arguments.node >= job.execution.nodes:
        raise JobError(
            f"--node {arguments.node}: the job has `train.nodes: {job.execution.nodes}`, counted from 0."
        )
    while True:
        log.info("Waiting for a run at %s.", job.execution.leader)
        try:
            log.info("The run has ended, after %d steps.", launch(job, None, arguments.node))
        except HeadraceError as error:
            log.warning("%s", error)
            time.sleep(1)  # the fault may last


def evaluate(arguments: Namespace, output: TextIO) -> None:
    model = arguments.model
    if model and not scheme(model):  # the flow may run in another folder
        model = find_model(model, Path.cwd()).location
    _run(arguments, output, "evaluate", lambda workspace: evaluate_job(workspace, model), model=model)


def generate(arguments: Namespace, output: TextIO) -> None:
    result = generation.generate(arguments)
    print(json.dumps(result) if arguments.json else escape_control_chars(result["text"]), file=output)


def trace(arguments: Namespace, output: TextIO) -> None:
    with open_workspace(arguments.job, arguments.store, arguments.set, guarded=False) as workspace:
        report = find_trace(workspace, arguments.run, arguments.step, arguments.record)
    summary.show(arguments, output, report, lambda: summary.write_trace(report, output))


def schema(arguments: Namespace, output: TextIO) -> None:
    from headrace.cli.schema.json_schema import job_schema

    print(json.dumps(job_schema(), indent=1), file=output)


def serve(arguments: Namespace, output: TextIO) -> None:
    from headrace.cli import serving  # only these two pay for Prefect before they have a job

    serving.serve(arguments, output)


def deploy(arguments: Namespace, output: TextIO) -> None:
    from headrace.cli import serving

    serving.deploy(arguments, output)


status, promote, gc = upkeep.status, upkeep.promote, upkeep.gc


def plugins(arguments: Namespace, output: TextIO) -> None:
    found: dict[str, dict[str, str]] = {group: {} for group in GROUPS}
    for group, described in found.items():
        for name, point in list_installed(group).items():
            try:
                described[name] = (point.load().__doc__ or "").strip().partition("\n")[0]
            except Exception as error:  # one broken package must not hide the others
                described[name] = f"Cannot be imported: {error}"
    report = {f"{group}s": described for group, described in found.items()}
    summary.show(arguments, output, report, lambda: summary.write_plugins(found, output))


def _workspace(arguments: Namespace) -> AbstractContextManager[Workspace]:
    return open_workspace(arguments.job, arguments.store, arguments.set, arguments.workers)


def _run(
    arguments: Namespace,
    output: TextIO,
    flow: str,
    direct: Callable[[Workspace], Report],
    prepared: Report | None = None,
    **parameters: Any,
) -> None:
    with _workspace(arguments) as workspace:
        reads = not (prepared or (flow == "pipeline" and UnfinishedRun(workspace).manifest()))
        if reads:
            workspace.check()  # a fault in the job shows now, and not after a server has started

        def resolve() -> None:
            if reads:
                workspace.resolve_recipes()  # an error in the template shows before any download

        if arguments.direct:
            if workspace.job.notify and flow == "pipeline":
                log.warning("notify: the block is on a Prefect server, so with --direct nothing is sent.")
            resolve()
            report = direct(workspace)
        else:
            from headrace.orchestration.server import prefect_server, refuse_passwords

            def meanwhile() -> None:
                import_module("headrace.flows.pipeline")
                resolve()

            refuse_passwords(arguments.set)
            job, store = str(Path(arguments.job).absolute()), str(workspace.store.root)
            with prefect_server(meanwhile):
                from headrace.flows import pipeline

                parameters |= {} if prepared else {"workers": arguments.workers}
                report = getattr(pipeline, flow)(job, store=store, overrides=arguments.set, **parameters)
    report = {**(prepared or {}), **report}
    summary.show(arguments, output, report, lambda: summary.write_report(report, output))
