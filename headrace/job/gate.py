"""Validates a job's `gate`, which is a check, a list of checks, or `false`."""

from collections.abc import Sequence

from headrace.job.job import JobSource
from headrace.job.scorers import Directions
from headrace.settings.base import Key, SettingError, check_keys, parse_settings, suggest
from headrace.settings.job import Check


def build_gate(value: object, metrics: Directions, sources: Sequence[JobSource]) -> tuple[Check, ...] | None:
    """Return `Job.gate` for the value of that key, or raise `SettingError`."""
    if value is False:
        return None
    if value is None:
        return ()
    if isinstance(value, dict):
        return (_build_check(value, ("gate",), metrics, sources),)
    if not (isinstance(value, list) and value):
        raise SettingError(
            ("gate",),
            f"expected a mapping ({{}} takes the defaults), a list of them, or false, not {value!r}.",
        )
    return tuple(_build_check(entry, ("gate", n), metrics, sources) for n, entry in enumerate(value))


def _build_check(entry: object, at: Key, metrics: Directions, sources: Sequence[JobSource]) -> Check:
    """Return a check with its metric filled in, if the job scores that metric and that source."""
    if not isinstance(entry, dict):
        raise SettingError(at, f"expected a mapping, such as {{metric: loss}}, not {entry!r}.")
    check_keys(entry, [Check], at)
    check = parse_settings(Check, {key: value for key, value in entry.items() if value is not None}, at)
    metric = check.metric or next(iter(metrics), "")
    if metric not in metrics:
        raise SettingError(
            (*at, "metric"), f"this job has no metric '{metric}' to compare. {suggest(metric, metrics)}"
        )
    names = [source.name for source in sources if source.role != "exclude"]
    if check.source is not None and check.source not in names:
        raise SettingError(
            (*at, "source"),
            f"this job scores no source named '{check.source}'. {suggest(check.source, names)}",
        )
    return check.model_copy(update={"metric": metric})
