"""What a job's history keeps of a finished run, with the decisions on its model."""

from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.runs.metrics import TrainingTotals
from headrace.runs.verdict import GateResult, Hold, ScoreRow
from headrace.scores import RunMetrics
from headrace.shards.accounting import Account
from headrace.store.versions import Versioned

Outcome = Literal["promoted", "refused", "held"]
"""A decision in a word. A model is *held* if something but the gate keeps it back."""

_HOLD_REASONS: dict[Hold, str] = {
    "no-promote": "This run was asked not to promote it.",
    "pinned": "The current model is pinned, until `headrace promote JOB --unpin`.",
    "withdrawn": "It was trained on records that its sources no longer hold.",
    "untrained": "No sampled reply was trained, so it is the model that the run started from.",
}


class Decision(Struct):
    """One decision on a run's model. `RunRecord` describes the fields."""

    time: datetime
    verdict: str
    outcome: Outcome
    gate_result: GateResult | None
    comparison: list[ScoreRow]


class RunRecord(Versioned):
    """A finished run and the decision on its model. The record stays when `gc` frees the run's folder."""

    run: str
    """The run's id, which is the name of its folder."""
    time: datetime
    """When the decision was made."""
    steps: int
    manifest: str
    settings: dict[str, Any]
    """The result of `snapshot_settings`, and digests of the base model and the gate."""
    metrics: RunMetrics
    gate_digest: str = msgspec.field(name="judged")
    """A digest of the gate's settings and the held-out data. The decision stands until it changes."""
    gate_result: GateResult | None = msgspec.field(name="verdict")
    """None if the model was compared with none, as under `gate: false`."""
    is_promoted: bool = msgspec.field(name="promoted")
    """Whether the decision was to promote the model. Another may be current by now."""
    is_applied: bool = msgspec.field(name="applied", default=False)
    """Whether the `current` link has been moved for this decision."""
    hold: Hold | None = None
    """What has kept the model back, though the gate would promote it. The decision stands while this does."""
    comparison: list[ScoreRow] = msgspec.field(default_factory=list)
    rivals: list[str] | None = None
    """The earlier runs whose models may be better, for a margin below zero. None if no check had one."""
    data: dict[str, Account] = msgspec.field(default_factory=dict)
    """The account of each source, by its name."""
    warnings: list[str] = msgspec.field(default_factory=list)
    earlier: list[Decision] = msgspec.field(default_factory=list)
    """The decisions that this one has replaced, oldest first."""
    started_from: str | None = None
    """As in the run's folder. Release 0.1.0 did not copy this or `training`."""
    training: TrainingTotals | None = None
    surprise: float | None = None
    """The mean loss of the run's new records under the model that was current, if they were scored."""

    @property
    def decision(self) -> Decision:
        """The latest decision."""
        outcome: Outcome = "promoted" if self.is_promoted else "held" if self.hold else "refused"
        return Decision(self.time, self.explain(), outcome, self.gate_result, self.comparison)

    @property
    def main_decision(self) -> Decision:
        """The decision that first promoted the model, or else the latest."""
        return next((each for each in self.earlier if each.outcome == "promoted"), self.decision)

    @property
    def finish_time(self) -> datetime:
        """When the run was first judged."""
        return self.earlier[0].time if self.earlier else self.time

    def explain(self) -> str:
        """Return the sentences that say why the model was promoted or not."""
        if self.gate_result:
            verdict = (
                f"The gate {'passed' if self.gate_result.has_passed else 'refused'} it: {self.gate_result}."
            )
        else:
            verdict = (
                "No gate has compared it." if self.is_promoted or self.hold else "Its scores are not finite."
            )
        return f"{verdict} {_HOLD_REASONS[self.hold]}" if self.hold else verdict
