"""Refuses the keys of a job that are valid alone, and cannot work together."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.job.job import JOB_PREFIX, Job, JobSource
from headrace.plugin.registry import PluginRef
from headrace.plugin.sampling import HasPrompts
from headrace.settings.base import Key, SettingError
from headrace.settings.job import Cadence, Execution, JobKeys, Training


def check_cadence(sources: Sequence[JobSource], training: Training, cadence: Cadence) -> None:
    """Refuse `replay`, `min_new` and `full_every` where they could have no effect."""
    values = {"replay": training.replay, **cadence.model_dump()}
    given = [key for key, value in values.items() if value is not None]
    if given and any(source.is_leased for source in sources):
        raise SettingError(
            ("train", given[0]),
            "a queue decides by itself which records are due. Use its `max_trained_count`.",
        )
    if cadence.full_every and training.start_from != "current":
        raise SettingError(
            ("train", "full_every"),
            "every run is a full one already. Set `start_from: current`, or remove this.",
        )


def check_validation(training: Training, keys: JobKeys, sources: Sequence[JobSource]) -> None:
    """Refuse `keep: best` and `patience` for a job that can have no validation split."""
    at = ("train", "keep" if training.keep == "best" else "patience")
    if any(source.is_leased for source in sources):
        raise SettingError(at, "a queue is never split, so it has no records to choose a checkpoint on.")
    if not keys.holdout:
        raise SettingError(
            at, "`holdout` also sizes the validation split that this needs, so it cannot be 0."
        )


def check_sharding(training: Training, execution: Execution) -> None:
    """Refuse FSDP with the tensors of `bitsandbytes`, which it cannot shard."""
    if execution.parallel == "fsdp" and (training.quantize or training.optimizer != "adamw"):
        key, what = ("quantize", "4-bit weights") if training.quantize else ("optimizer", "an 8-bit state")
        raise SettingError(("train", key), f"`parallel: fsdp` cannot shard {what}. Use one or the other.")


def check_queue(sources: Sequence[JobSource], training: Training, execution: Execution) -> None:
    """Refuse the training keys that do not work with a queue that has `follow`."""
    if not any(source.is_leased and source.reader.values["follow"] for source in sources):
        return
    if execution.parallel == "fsdp":
        raise SettingError(
            ("train", "parallel"), "`follow` publishes whole weights each round, so it needs ddp."
        )
    if (training.epochs or 1) > 1:
        raise SettingError(
            ("train", "epochs"), "a queue that is followed has no epochs. Raise `max_trained_count`."
        )


def check_text_comparison(
    keys: JobKeys, sources: Sequence[JobSource], kinds: Mapping[str, PluginRef[Any]]
) -> None:
    """Refuse `role: exclude`, `dedup: near` and `decontaminate` where the job's data cannot support them."""
    requests: list[Key] = [
        ("sources", n, "role") for n, source in enumerate(sources) if source.role == "exclude"
    ]
    if len(requests) == len(sources):
        raise SettingError(("sources",), "all have `role: exclude`, so there is nothing to prepare.")
    if keys.dedup == "near":
        requests.append(("dedup",))
    if keys.decontaminate:
        requests.append(("decontaminate",))
    if not requests:
        return
    for name, kind in kinds.items():
        if not kind.plugin.has_prose:
            raise SettingError(
                requests[0], f"this compares what records say, which the kind {name} does not offer."
            )
    if any(source.is_leased for source in sources):
        raise SettingError(requests[0], "this needs all records at once, and a queue is trained in rounds.")


def check_sampling(job: Job) -> None:
    """Refuse what a job with `sample` cannot have, and prompts among the sources of any other."""
    sampling, training = job.sampling, job.training
    for index, source in enumerate(job.sources):
        if issubclass(job.kinds[source.kind].plugin, HasPrompts) != bool(sampling):
            raise SettingError(
                ("sources", index, "kind"),
                "either all sources are prompts to sample from, or none. Remove it.",
            )
    if not sampling:
        return
    if job.leased_source:
        raise SettingError(
            ("sample",), "a queue's replies are sampled already. To read prompts, name a `collection`."
        )
    if job.objective.plugin.reward_scorer(job.objective.settings):
        raise SettingError(
            ("train", "scorer"), "with `sample`, the reward comes from `scorers`. List it there."
        )
    if not any(scorer.weight for scorer in job.scorers):
        raise SettingError(
            ("sample",), "its replies need a reward. List a scorer with a weight under `scorers`."
        )
    obstacles = {
        "add `train.lora: {}`": not training.lora,
        "it cannot go with `train.start_from: current`": training.start_from == "current",
        "that cannot be another job's, which changes": job.model.startswith(JOB_PREFIX),
        "it cannot go with `train.parallel: fsdp`": job.execution.parallel == "fsdp",
    }
    for advice, is_met in obstacles.items() if sampling.url else ():
        if is_met:
            raise SettingError(
                ("sample", "url"), f"the server gets each round's adapter for the job's `model`, so {advice}."
            )
