"""Ranks records by how wrong they look to a model. docs/how-to/find-wrong-records.md has the rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

import numpy as np

from headrace.evaluation.samples import Located, find_conflicts, locate_last
from headrace.manifest import manifest_path, read_manifest
from headrace.plugin.examples import HasExamples, Prompt
from headrace.runs.suspects import Reason, Surprise, Suspect, Suspects, save_suspects
from headrace.scores import Metrics, Scores
from headrace.store.hashing import DIGEST_SIZE
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

if TYPE_CHECKING:
    from headrace.training.builder import RunBuilder

_MAX_QUOTED_CHARS = 1000
_MAX_NEW_TOKENS = 256
_MAX_OTHERS_NAMED = 3
_Z_95 = 1.96

_Ranked = tuple[Located, Suspect]


@dataclass(frozen=True)
class Inquiry:
    """What a ranking needs besides the model, and the manifest that holds out the records to score."""

    prepared: str
    """The digest of the manifest of all records."""
    judge: str | None
    num_explained: int
    """How many of the first suspects get their texts and the model's answer."""
    has_old_conflicts: bool
    """Whether to seek conflicts among the records that are not scored."""


class SuspectFinder:
    """Does for an `Inquiry` what `Evaluator` does for an evaluation."""

    def __init__(
        self, workspace: Workspace, builder: "RunBuilder", manifest: StorePath, inquiry: Inquiry
    ) -> None:
        self._workspace = workspace
        self._builder = builder
        self._manifest = manifest
        self._inquiry = inquiry
        self._prepared = manifest_path(workspace.store, inquiry.prepared)
        self._contents = read_manifest(self._prepared)[1]
        self._kind = workspace.create_kind(self._contents, self._contents.kind)

    def evaluate(self, folder: StorePath, weights: str) -> Metrics:
        """Save the ranking in `folder`. All ranks must call this."""
        builder = self._builder
        builder.run_on_replicas(lambda: self._rank(folder, weights) if builder.replicas.is_main else None)
        return builder.setup.ranks.broadcast({})

    def _rank(self, folder: StorePath, weights: str) -> None:
        scores = Scores()
        self._builder.evaluate(self._manifest, folder, weights, scores)
        metric = "loss" if "loss" in scores.units else next(iter(scores.units), "loss")
        units = {
            int.from_bytes(bytes.fromhex(name)[:8], "little"): (math.inf if total is None else total, weight)
            for name, (total, weight) in scores.units.get(metric, {}).items()
            if _is_record_id(name) and weight
        }
        scored = self._rank_by_score(metric, units)
        conflicts = {located.key: (located, suspect) for located, suspect in self._rank_conflicts(scored)}
        # Taken in turns, so that data with many good answers to one prompt does not bury the rest.
        rankings = [scored, list(conflicts.values())][:: 1 if self._inquiry.judge else -1]
        ranking = {
            each[0].key: conflicts.get(each[0].key, each) for each in chain(*zip_longest(*rankings)) if each
        }
        self._explain(list(ranking.values())[: self._inquiry.num_explained])
        surprise = _measure_surprise(list(units.values())) if metric == "loss" else None
        suspects = [suspect for _, suspect in ranking.values()]
        save_suspects(folder, Suspects(self._inquiry.judge, len(scored), surprise, suspects))

    def _rank_by_score(self, metric: str, units: dict[int, tuple[float, float]]) -> list[_Ranked]:
        """Sort by how far a record's summed loss exceeds the usual, over the root of its length.

        By the mean loss short records would come first, and by the sum long ones.
        """
        finite = [unit for unit in units.values() if math.isfinite(unit[0])]
        usual = sum(total for total, _ in finite) / (sum(weight for _, weight in finite) or 1)
        sign = -1 if self._workspace.job.metrics.get(metric) == "higher" else 1
        ranked = []
        for located in locate_last(self._workspace.store, self._contents, np.array(list(units), np.uint64)):
            total, weight = units[located.identity]
            detail = f"its {metric} is {total / weight:.3g}, against a mean of {usual:.3g}"
            suspect = _describe(located, "high loss" if sign > 0 else "low score", detail)
            suspect.loss = total / weight if metric == "loss" else None
            excess = sign * (total - usual * weight) / math.sqrt(weight)
            ranked.append((excess if math.isfinite(excess) else math.inf, located, suspect))
        return [(located, suspect) for _, located, suspect in sorted(ranked, key=lambda each: -each[0])]

    def _rank_conflicts(self, scored: list[_Ranked]) -> Iterator[_Ranked]:
        """Yield the records of each conflict, beginning with the one whose record has the worst score."""
        ranks = {located.identity: (rank, suspect.loss) for rank, (located, suspect) in enumerate(scored)}
        unscored = len(scored) // 2, None  # so it goes before a reply that the model agrees with

        def find_rank(records: list[Located]) -> int:
            return min(ranks.get(each.identity, unscored)[0] for each in records)

        among = None if self._inquiry.has_old_conflicts else np.array(list(ranks), np.uint64)
        conflicts = find_conflicts(self._prepared, self._kind, among)
        for replies in sorted(conflicts, key=lambda replies: min(map(find_rank, replies))):
            for records in sorted(replies, key=lambda records: (len(records), find_rank(records))):
                others = [each[0].record for each in replies[: _MAX_OTHERS_NAMED + 1] if each is not records]
                detail = f"its prompt has another answer at {', '.join(others[:_MAX_OTHERS_NAMED])}"
                for located in records:
                    suspect = _describe(located, "conflicting answers", detail)
                    suspect.loss = ranks.get(located.identity, unscored)[1]
                    yield located, suspect

    def _explain(self, ranked: list[_Ranked]) -> None:
        """Add each record's texts, and the model's reply to those that have a prompt."""
        prompts, asked, kind = [], [], self._kind
        for located, suspect in ranked:
            if isinstance(kind, HasExamples) and (exchange := located.read_exchange(kind)):
                suspect.prompt = kind.quote_turn(exchange.prompt_ids)[-_MAX_QUOTED_CHARS:]
                suspect.reference = kind.quote_turn(exchange.reply_ids)[:_MAX_QUOTED_CHARS]
                limit = self._workspace.job.max_new_tokens or min(
                    2 * len(exchange.reply_ids) + 16, _MAX_NEW_TOKENS
                )
                prompts.append(Prompt(tuple(exchange.prompt_ids.tolist()), limit, tuple(exchange.images)))
                asked.append(suspect)
            else:
                view = self._workspace.create_kind(self._contents, located.source.kind).show(
                    located.source, located.row
                )
                suspect.reference = "".join(text for text, _ in view.segments)[:_MAX_QUOTED_CHARS]
        for index, completion in self._builder.complete_prompts(prompts) if prompts else ():
            asked[index].answer = completion.text[:_MAX_QUOTED_CHARS]


def _describe(located: Located, reason: Reason, detail: str) -> Suspect:
    origin = located.origin
    line = None if origin.unit == "file" or origin.ids else origin.first + located.offset
    return Suspect(located.source.name, located.record, origin.file, line, reason, detail)


def _is_record_id(name: str) -> bool:
    return len(name) == 2 * DIGEST_SIZE and not name.strip("0123456789abcdef")


def _measure_surprise(units: list[tuple[float, float]]) -> Surprise | None:
    """Return the mean loss for each token, with the standard error of a ratio of sums over records."""
    totals, weights = np.array(units, float).reshape(-1, 2).T
    if len(totals) < 2 or not np.isfinite(totals).all():
        return None
    loss = float(totals.sum() / weights.sum())
    error = float(np.std(totals - loss * weights, ddof=1) / weights.mean()) / math.sqrt(len(totals))
    return Surprise(loss, loss - _Z_95 * error)
