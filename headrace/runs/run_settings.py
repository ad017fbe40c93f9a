"""The settings of a job that identify its run. A change to their form gives every run a new id."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from headrace.job import Job
from headrace.plugin.registry import PluginRef
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace


class RunSettings(TypedDict):
    """The settings that decide a run's result, besides its data and its base model."""

    seed: int
    train: dict[str, Any]
    """The `Training` keys that differ from their defaults."""
    objective: Sequence[object]
    """A pair: the objective's `PluginRef.code`, and its settings that differ from their defaults."""
    selection: NotRequired[str]
    """With `keep: best` or `patience`, a digest of the metric that decides, and how often it is taken."""
    reference: NotRequired[str]
    """The `Model.identity` of the model that `train.reference` names."""
    sampling: NotRequired[str]
    """With `sample`, a digest of how replies are drawn, rewarded and chosen."""


def run_settings(job: Job) -> RunSettings:
    """Return the job's settings that go into a run's id.

    Defaults are left out, so that a setting which a later release adds does not change the ids of old runs.
    """
    train = job.training.model_dump(mode="json", exclude_defaults=True)
    if train.get("keep") == ("best" if job.training.patience else "last"):
        del train["keep"]
    settings: RunSettings = {"seed": job.seed, "train": train, "objective": _plugin_key(job.objective)}
    if job.training.validates:
        scorers = [scorer.cache_key for scorer in job.all_scorers if job.main_metric in scorer.metrics]
        settings["selection"] = digest_value(
            job.main_metric, job.execution.eval_every, scorers, scorers and job.max_new_tokens
        )
    if job.reference_model:
        settings["reference"] = job.reference_model.identity
    if sampling := job.sampling:
        kind_keys = _plugin_key(job.kinds[job.kind])[1] | {
            "sample": sampling.model_dump(exclude_defaults=True, exclude=set(sampling.passing))
        }
        rewards = [(scorer.cache_key, scorer.weight) for scorer in job.scorers if scorer.weight]
        settings["sampling"] = digest_value(kind_keys, rewards, job.max_new_tokens)
    return settings


def data_settings(workspace: Workspace) -> object:
    """Return the settings that say which data the job asks for, whatever its sources hold at present.

    As in `run_settings`, the defaults of plugins' settings are left out.
    """
    job = workspace.job
    sources = [
        (
            source.name,
            source.shown_path,
            source.role,
            source.weight,
            source.kind,
            source.options,
            _plugin_key(source.reader),
            source.converter and source.converter.cache_key,
        )
        for source in job.inputs
    ]
    augmentations = [
        (_plugin_key(augmentation.augmenter), augmentation.variants) for augmentation in job.augment
    ]
    kinds = [_plugin_key(kind) for kind in job.kinds.values()]
    selection = job.holdout, job.dedup, job.decontaminate, job.shuffle
    settings = job.name, sources, augmentations, kinds, workspace.recipes, selection
    choices = [source.where for source in job.inputs], [ref.cache_key for ref in job.filters]
    chosen = (settings, choices) if any(choices[0]) or job.filters else settings
    return (chosen, "validation") if job.needs_validation else chosen


def _plugin_key(ref: PluginRef[Any]) -> tuple[object, dict[str, Any]]:
    """Return a plugin's code and its non-default settings, without those that may change during a run."""
    changeable_keys = set(ref.plugin.Settings.passing)
    return ref.code, ref.settings.model_dump(mode="json", exclude_defaults=True, exclude=changeable_keys)
