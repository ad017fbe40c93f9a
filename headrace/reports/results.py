"""The results of the flows, which `--json` prints. They are plain dictionaries at run time."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict, cast

import msgspec

from headrace.manifest import Manifest, SourceEntry, drops_path, find_prepared, read_manifest
from headrace.runs.history import History, history_of
from headrace.runs.metrics import TrainingTotals, sum_metrics
from headrace.runs.notices import count_vanished, list_notices
from headrace.runs.records import list_identities
from headrace.runs.run_record import Outcome, RunRecord
from headrace.runs.seen import find_seen
from headrace.scores import Metrics, RunMetrics
from headrace.shards.accounting import Account, sum_accounts
from headrace.shards.unread import split_notes
from headrace.steps.fit import TrainedModel
from headrace.steps.select import PreparedData
from headrace.store.paths import StorePath, write_file
from headrace.workspace import Workspace

_LAST_RESULT = "report.json"


class RecordCounts(TypedDict):
    """The account of records: read = kept + held out + dropped."""

    read: int
    kept: int
    held_out: int
    dropped: dict[str, int]
    """By reason."""


class AccountFigures(TypedDict):
    """What became of some records."""

    records: RecordCounts
    notes: dict[str, int]
    unread_keys: dict[str, int]
    """By path, how many records have a key that reading did not use."""


class DataFigures(AccountFigures):
    """The size of one prepared source, or of all together. Samples and tokens are those of training."""

    samples: int
    tokens: int
    trained_tokens: int
    fill: float | None
    """The fraction of the packed rows that is not padding."""


class PartCounts(TypedDict):
    """How many parts a preparation built, and how many it found cached."""

    built: int
    reused: int


class PrepareResult(DataFigures):
    """The result of `headrace prepare`."""

    manifest: str
    parts: PartCounts
    drops: str
    """The path of the file that lists every dropped record."""
    sources: dict[str, DataFigures]
    excluded: dict[str, int]
    """The number of records in each source with `role: exclude`."""
    warnings: list[str]
    """The data alarms: how each source has moved far from its earlier nights."""


class CheckFigures(TypedDict):
    """A `headrace.runs.verdict.CheckResult` as JSON."""

    metric: str
    against: str
    candidate: float | None
    incumbent: float | None
    gain: float | None
    interval: list[float] | None
    margin: float
    passed: bool
    obstacle: str | None
    rule: str
    limit: float | None
    source: str | None
    topics: int | None
    smallest_gain: float | None


class GateFigures(CheckFigures):
    """A `headrace.runs.verdict.GateResult` as JSON."""

    checks: list[CheckFigures]
    left_out: int


class ScoreFigures(TypedDict):
    """A `headrace.runs.verdict.ScoreRow` as JSON."""

    metric: str
    source: str | None
    records: int
    base: float | None
    current: float | None
    new: float | None


class RoundFigures(AccountFigures):
    """The rounds that a run took from a queue or sampled, and the account of their rollouts."""

    count: int


class ExportFigures(TypedDict):
    """The state of one entry of `export`. It has a `path`, or else an `error`."""

    name: str
    use: str
    run: str
    """The run whose model is current."""
    path: str | None
    agreement: float | None
    """For a converted model, how well it agrees with the gated one, up to 1."""
    new: bool
    """Whether it was exported just now."""
    error: str | None


class ExportResult(TypedDict):
    """The result of `headrace export`."""

    exports: list[ExportFigures]


class TrainResult(TypedDict):
    """The result of the training flow."""

    manifest: str
    """What the run trains on. Under `replay` it lists the new and the replayed records."""
    model: str
    steps: int
    training: TrainingTotals
    metrics: RunMetrics
    outcome: Outcome | Literal["unchanged"]
    """What this run has decided on the model. It is `unchanged` if an earlier decision stands."""
    skipped: str | None
    """Why the night had too little to train on. The rest is then the result of the current model's run."""
    promoted: bool
    """Whether this run's model is the current one now."""
    gate: GateFigures | None
    comparison: list[ScoreFigures]
    warnings: list[str]
    verdict: str
    """A sentence that says why the model is current or not."""
    current: str | None
    vanished_records: int
    """How many records the current model has seen that the sources no longer hold."""
    notices: list[str]
    """Sentences on those, and on erased records."""
    rounds: NotRequired[RoundFigures]
    report: str | None
    """The path of the HTML report, unless writing it failed."""
    history: str | None
    """The path of the job's history page, unless writing it failed."""
    exports: list[ExportFigures]


class RunResult(PrepareResult, TrainResult):
    """The result of `headrace run` and `headrace train`."""


class EvaluateResult(TypedDict):
    """The result of `headrace evaluate`."""

    metrics: Metrics


class TrialResult(TypedDict):
    """The result of training one variant of a sweep. The metrics are those of the validation split."""

    model: str
    steps: int
    metrics: Metrics


class VariantResult(TypedDict):
    """One variant of a sweep. It has the values of a `TrialResult`, or else an `error`."""

    settings: list[str]
    """The `--set` arguments in which it differs from the others."""
    model: str | None
    steps: int | None
    metrics: Metrics
    error: str | None


class SweepResult(TypedDict):
    """The result of `headrace sweep`."""

    metric: str
    variants: list[VariantResult]
    """The best comes first."""


def prepare_result(prepared: PreparedData, warnings: Sequence[str] = ()) -> PrepareResult:
    """Summarise a published manifest."""
    manifest = read_manifest(prepared.manifest)[1]
    parts = sum(len(source.shards) for source in manifest.sources)
    return {
        "manifest": str(prepared.manifest),
        **_data_figures(manifest, manifest.sources),
        "parts": {"built": prepared.parts_built, "reused": parts - prepared.parts_built},
        "drops": str(drops_path(prepared.manifest)),
        "sources": {source.name: _data_figures(manifest, [source]) for source in manifest.sources},
        "excluded": manifest.excluded,
        "warnings": list(warnings),
    }


def train_result(
    workspace: Workspace,
    manifest: StorePath,
    trained: TrainedModel,
    metrics: RunMetrics,
    record: RunRecord,
    *,
    is_news: bool,
) -> TrainResult:
    """Summarise a finished run. Its `report`, `history` and `exports` are left for the caller to fill in."""
    history = history_of(workspace)
    is_current = history.current == record.run
    vanished = count_vanished(workspace, list_identities(find_prepared(manifest)))
    result: TrainResult = {
        "manifest": str(manifest),
        "model": str(trained.model),
        "steps": trained.steps,
        "training": sum_metrics(trained.model.parent, find_seen(workspace.store, record.run).novelty),
        "metrics": metrics,
        "outcome": record.decision.outcome if is_news else "unchanged",
        "skipped": None,
        "promoted": is_current,
        "gate": to_json_values(record.gate_result),
        "comparison": to_json_values(record.comparison),
        "warnings": record.warnings,
        "verdict": _explain_promotion(record, is_current),
        "current": history.current and str(history.link),
        "vanished_records": vanished,
        "notices": list_notices(workspace, vanished),
        "report": None,
        "history": None,
        "exports": [],
    }
    if trained.rounds:
        count, account = trained.rounds
        result["rounds"] = {"count": count, **_account_figures(account)}
    return result


def save_train_result(history: History, result: TrainResult) -> None:
    """Leave the result in the store, for a pipeline that had another machine do the training."""
    write_file(history.folder / _LAST_RESULT, json.dumps(result).encode())


def load_train_result(history: History) -> TrainResult:
    """Read the result that the job's latest training flow saved."""
    result = json.loads((history.folder / _LAST_RESULT).read_bytes())
    # During an upgrade, the other worker may still run an earlier release.
    result["training"] = {"new_records": None, "replayed_records": None} | result["training"]
    later_keys: dict[str, Any] = {
        "outcome": "unchanged",
        "skipped": None,
        "vanished_records": 0,
        "notices": [],
        "exports": [],
    }
    return cast(TrainResult, later_keys | result)


def remove_train_result(history: History) -> None:
    """Delete the saved result, whose metrics may quote records."""
    (history.folder / _LAST_RESULT).unlink(missing_ok=True)


def to_json_values(value: object) -> Any:
    """Return a stored structure as it would be read back from JSON."""
    return msgspec.json.decode(msgspec.json.encode(value))


def _explain_promotion(record: RunRecord, is_current: bool) -> str:
    if is_current != record.is_promoted:
        return f"`headrace promote` has chosen {'it' if is_current else 'another model since'}."
    return record.explain()


def _data_figures(manifest: Manifest, sources: Sequence[SourceEntry]) -> DataFigures:
    account = sum_accounts(source.account for source in sources)
    return {
        **_account_figures(account),
        "samples": sum(group.samples for source in sources for group in source.train),
        "tokens": sum(source.tokens for source in sources),
        "trained_tokens": sum(source.trained_tokens for source in sources),
        "fill": manifest.packing_efficiency(sources),
    }


def _account_figures(account: Account) -> AccountFigures:
    notes, unread_keys = split_notes(account.notes)
    return {"records": count_records(account), "notes": notes, "unread_keys": unread_keys}


def count_records(account: Account) -> RecordCounts:
    return {
        "read": account.read,
        "kept": account.kept,
        "held_out": account.held_out,
        "dropped": account.dropped,
    }
