"""What a user should know of the current model's data: records that have vanished, or were erased."""

from headrace.runs.erasures import find_marked, read_erasures
from headrace.runs.history import history_of
from headrace.runs.seen import find_seen
from headrace.shards.topics import Keys
from headrace.workspace import Workspace


def count_vanished(workspace: Workspace, present: Keys) -> int:
    """Return how many records the current model has learnt that are not among the identities `present`."""
    current = history_of(workspace).current
    if current is None or workspace.job.leased_source:  # a queue's records are used up by design
        return 0
    return find_seen(workspace.store, current).count_vanished(present)


def list_notices(workspace: Workspace, vanished: int) -> list[str]:
    """Return a sentence for each thing that is amiss. `vanished` is the result of `count_vanished`."""
    job, history = workspace.job, history_of(workspace)
    notices = []
    if any(not erasure.completed for erasure in read_erasures(history)):
        notices.append(
            "An erasure was cut short, so its text may remain. `headrace erase JOB --yes` ends it."
        )
    if history.current in find_marked(history):
        advice = "If the gate refuses its successor, `headrace promote JOB RUN` overrules that."
        if history.is_pinned:
            advice = "It is pinned, until `headrace promote JOB --unpin`."
        notices.append(
            f"The current model has learnt from erased records, and goes once it is replaced. {advice}"
        )
    elif vanished:
        records = "1 record that has" if vanished == 1 else f"{vanished:,} records that have"
        cure = " `--set train.full_every=1` trains one that has not." * (job.training.start_from == "current")
        notices.append(
            f"The current model has seen {records} since been removed from the sources or changed.{cure}"
        )
    return notices
