"""Validates a job's `scorers`, and gives each the name of its metric."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from headrace.errors import JobError
from headrace.plugin import Scorer
from headrace.plugin.examples import HasExamples
from headrace.plugin.registry import PluginRef
from headrace.plugin.sampling import HasPrompts
from headrace.settings.base import Key, SettingError, parse_settings
from headrace.settings.job import ScorerKeys
from headrace.settings.plugin_spec import PluginSpec

Directions = dict[str, Literal["higher", "lower"]]
"""By metric, which direction is better. The first is the gate's default."""

_RESERVED_NAMES = ("perplexity", "sources", "files", "prompts", "truncated", "step", "format")


@dataclass(frozen=True)
class JobScorer:
    """A scorer, and the name of its metric."""

    name: str
    ref: PluginRef[Scorer]
    key: str = "scorers"
    """The job key that names it, for messages."""
    weight: float = 1.0
    """Under `sample`, the factor on its score in the reward."""

    @property
    def metrics(self) -> list[str]:
        return [self.name, *(f"{self.name}/{submetric}" for submetric in self.ref.plugin.submetrics)]

    @property
    def cache_key(self) -> object:
        assert self.ref.folder is not None
        return self.name, self.ref.cache_key, self.ref.plugin.read_inputs(self.ref.settings, self.ref.folder)


def build_scorers(
    specs: Sequence[PluginSpec], kind: PluginRef[Any], objective: PluginRef[Any], folder: Path
) -> tuple[JobScorer, ...]:
    """Return `Job.scorers` for the value of that key, or raise `SettingError`."""
    if specs and not issubclass(kind.plugin, HasExamples):
        raise SettingError(("scorers",), f"they rate replies to prompts, and the kind {kind.name} has none.")
    is_sampled = issubclass(kind.plugin, HasPrompts)
    taken = {*_RESERVED_NAMES, *list_metrics((), objective, is_sampled=is_sampled)}
    scorers = []
    for index, spec in enumerate(specs):
        scorer = _build_scorer(spec if isinstance(spec, dict) else {"use": spec}, folder, ("scorers", index))
        if scorer.weight != 1 and not is_sampled:
            raise SettingError(("scorers", index, "weight"), "it weighs a reward, so it needs `sample`.")
        if not taken.isdisjoint(scorer.metrics):
            raise SettingError(
                ("scorers", index),
                f"the job already reports '{scorer.name}'. Give this scorer another `name`.",
            )
        taken.update(scorer.metrics)
        scorers.append(scorer)
    return tuple(scorers)


def list_metrics(scorers: Sequence[JobScorer], objective: PluginRef[Any], *, is_sampled: bool) -> Directions:
    """Return the metrics that a gate can compare: those of the scorers, and then those of the objective.

    A job that samples has its reward first. It has no held-out replies for the objective to score.
    """
    directions: Directions = {metric: "higher" for scorer in scorers for metric in scorer.metrics}
    if is_sampled:
        return {"reward": "higher", **directions}
    return directions | dict(objective.plugin.metrics(objective.settings))


def compute_reward(scorers: Sequence[JobScorer], scores: Mapping[str, float]) -> float | None:
    """Return the weighted sum of a reply's scores, or None if no scorer with a weight has given it one."""
    terms = [each.weight * scores[each.name] for each in scorers if each.weight and each.name in scores]
    return sum(terms) if terms else None


def _build_scorer(spec: Mapping[str, Any], folder: Path, at: Key) -> JobScorer:
    keys = dict(spec)
    own_keys = PluginRef[Scorer].find("scorer", keys["use"], folder, at).plugin.Settings.model_fields
    name = keys["use"] if "name" in own_keys else keys.pop("name", keys["use"])
    weight = 1.0 if "weight" in own_keys else keys.pop("weight", 1.0)
    weight = parse_settings(ScorerKeys, {"use": keys["use"], "weight": weight}, at).weight
    if not (isinstance(name, str) and name.strip() and "/" not in name):
        raise SettingError((*at, "name"), f"expected a name without a slash, not {name!r}.")
    ref = PluginRef[Scorer].from_spec("scorer", keys, folder, at)
    try:
        ref.plugin.read_inputs(ref.settings, folder)
    except JobError as error:
        raise SettingError(at, str(error)) from None
    return JobScorer(name, ref, weight=weight)
