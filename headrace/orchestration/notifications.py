"""Tells of what has happened to a job: as Prefect events, and through the job's notification block."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from prefect import get_run_logger
from prefect.blocks.core import Block
from prefect.events import emit_event
from prefect.utilities.urls import url_for

from headrace.errors import BusyError, JobError
from headrace.job import Job
from headrace.orchestration.flow_runs import find_top_run
from headrace.reports.night import describe_export, identify_run
from headrace.reports.results import ExportFigures, TrainResult
from headrace.settings.operation import EventName, Notify
from headrace.strings.references import conceal, conceal_values

log = logging.getLogger(__name__)


@dataclass
class Announcer:
    """Announces the events of one job. A failure to do so only warns."""

    job_name: str
    notify: Notify | None

    @classmethod
    def for_job(cls, job: Job) -> Self:
        return cls(job.name, job.notify)

    def follow(self, job: Job) -> None:
        """Take the name and the block from the job, now that its file has been read."""
        self.job_name, self.notify = job.name, job.notify

    def emit(self, event: EventName, message: str, **payload: object) -> None:
        """Emit the Prefect event `headrace.EVENT`, which automations can follow."""
        resource = {
            "prefect.resource.id": f"headrace.job.{self.job_name}",
            "prefect.resource.name": self.job_name,
        }
        emit_event(f"headrace.{event}", resource, payload=conceal_values({"message": message, **payload}))

    def send(self, events: Sequence[EventName], subject: str, body: str) -> None:
        """Send one message with a link to the top flow run, if `notify` asks for any of these events."""
        if self.notify and not set(events).isdisjoint(self.notify.events):
            try:
                top = find_top_run()
                link = top and url_for("flow-run", obj_id=top)
                text = conceal(f"{body}\n{link or ''}".strip())
                _load_block(self.notify.block).notify(text, f"{self.job_name}: {subject}")
            except Exception as error:  # its message may hold the block's secret URL
                cause = type(error).__name__
                log.warning("notify: the block %s is missing or did not send (%s).", self.notify.block, cause)

    def announce(self, event: EventName, subject: str, message: str, **payload: object) -> None:
        self.emit(event, message, **payload)
        self.send([event], subject, message)

    def announce_decision(self, result: TrainResult, *, sends: bool) -> None:
        """Announce a new verdict. Its message also has the data alarms, whose event preparation emits."""
        outcome, warnings = result["outcome"], result["warnings"]
        assert outcome != "unchanged"
        self.emit(
            outcome,
            result["verdict"],
            run=identify_run(result),
            model=result["model"],
            report=result["report"],
        )
        subject = "the new model is not promoted"
        if outcome == "promoted":
            subject = "the new model is promoted" + ", on unusual data" * bool(warnings)
        if sends:
            events: list[EventName] = [outcome, "data-alarm"] if warnings else [outcome]
            self.send(events, subject, "\n".join([result["verdict"], *warnings]))

    def announce_exports(self, exports: Sequence[ExportFigures]) -> None:
        for export in exports:
            if export["error"]:
                self.announce("export-failed", "an export failed", describe_export(export), **export)
            elif export["new"]:
                self.announce("exported", "the model is exported", describe_export(export), **export)

    @contextmanager
    def announce_failure(self) -> Iterator[None]:
        """Log and announce an error that leaves the block, and let it propagate."""
        try:
            yield
        except Exception as error:
            message = str(error) or repr(error)
            get_run_logger().error("%s", message)  # in plain words, before Prefect's traceback
            if isinstance(error, BusyError):  # the night that is under way is in no trouble
                self.announce("skipped", "a run was skipped", message)
            else:
                self.announce("failed", "the run failed", message)
            raise


def check_block(job: Job) -> None:
    """Raise `JobError` unless the server has the job's notification block."""
    if not job.notify:
        return
    try:
        block = _load_block(job.notify.block)
    except ValueError:
        raise JobError(
            f"{job.file}: notify: the Prefect server has no block {job.notify.block}. Create it in the UI, "
            "under Blocks. `headrace serve` without a job shows the UI."
        ) from None
    except KeyError:  # its class comes with a package that only the workers need
        return
    if not hasattr(block, "notify"):
        raise JobError(f"{job.file}: notify: the block {job.notify.block} cannot send notifications.")


def _load_block(name: str) -> Any:
    return Block.load(name, _sync=True)  # type: ignore[call-arg]
