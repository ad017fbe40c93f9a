"""Which model a run started from, and which the next one can."""

import logging
from collections.abc import Iterator
from itertools import takewhile

from headrace.models.resolve import Model
from headrace.runs.erasures import find_marked
from headrace.runs.history import History
from headrace.runs.run import read_run_file
from headrace.strings.references import conceal

log = logging.getLogger(__name__)


def find_parent(history: History, run: str) -> str | None:
    """Return the run that this one started from. None stands for the base model, or for not known."""
    if run_file := read_run_file(history.model(run).parent):
        return run_file.get("started_from")
    record = history.record(run)
    return record.started_from if record else None


def iter_lineage(history: History, run: str | None) -> Iterator[str]:
    """Yield a run and then its ancestors, newest first."""
    visited = set()
    while run and run not in visited:  # an id that `gc` has freed can be used again
        visited.add(run)
        yield run
        run = find_parent(history, run)


def find_start(history: History, base: Model) -> str | None:
    """Return the run to continue from: the current one, or if that is marked its newest clean ancestor.

    None stands for the base model, which is also the start if the current model descends from another.
    """
    marked = find_marked(history)
    clean = (run for run in iter_lineage(history, history.current) if run not in marked)
    start = next((run for run in clean if history.model(run).exists()), None)
    run_file = read_run_file(history.model(start).parent) if start else None
    if run_file and run_file["weights"] != base.identity:
        # A new commit of the same hub model is no reason to give up what has been learnt.
        is_same_hub_model = base.revision and run_file["model"] == conceal(base.name)
        if not is_same_hub_model:
            log.warning(
                "The current model comes from other weights than %s, so this run starts from that.", base.name
            )
            return None
    return start


def count_runs_since_full(history: History) -> int:
    """Return how many runs have finished since the last that started from the base model, promoted or not."""
    newest_first = sorted(history.runs(), key=lambda record: record.finish_time, reverse=True)
    return len(list(takewhile(lambda record: find_parent(history, record.run), newest_first)))
