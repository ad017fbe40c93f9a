"""Turns a job's raw keys into a `Job`, giving each plugin the keys that its settings model names."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.job.job import Augmentation, Job, JobSource
from headrace.plugin.registry import PluginRef, list_installed, load_installed
from headrace.settings.base import Key, SettingError, check_keys, parse_settings, suggest
from headrace.settings.job import AugmentKeys, Execution, Gate, JobKeys, SourceKeys, Training
from headrace.settings.plugin_spec import PluginGroup
from headrace.strings.urls import redact, redact_values, scheme


def build_job(values: Mapping[str, Any], file: Path, overrides: tuple[str, ...]) -> Job:
    folder = file.parent
    kinds = _kinds(values, folder)
    plugins = [kind.plugin for kind in kinds.values()]
    check_keys(values, [JobKeys, *(p.Settings for p in plugins), *(p.Options for p in plugins)], ())
    keys = parse_settings(JobKeys, {key: value for key, value in values.items() if value is not None}, ())
    for plugin in plugins:
        parse_settings(plugin.Options, values, ())

    sources = [_source(entry, ("sources", i), keys, values, kinds) for i, entry in enumerate(keys.sources)]
    training = parse_settings(Training, keys.train, ("train",))
    main, at = kinds[keys.kind], ("train", "objective")
    objective = PluginRef[Any].find("objective", training.objective or main.plugin.objective, folder, at)
    if not objective.plugin.needs <= main.plugin.batch_keys:
        raise SettingError(at, f"{objective.name} cannot train the kind {main.name}.")
    execution = parse_settings(Execution, keys.train, ("train",))
    follows = any(s.is_leased and s.reader.values["follow"] for s in sources)
    if follows and execution.parallel == "fsdp":
        raise SettingError(
            ("train", "parallel"), "`follow` publishes whole weights each round, so it needs ddp."
        )
    if (training.epochs or 1) > 1 and follows:
        raise SettingError(
            ("train", "epochs"), "a queue that is followed has no epochs. Raise `max_trained_count`."
        )
    check_keys(keys.train, [Training, Execution, objective.plugin.Settings], ("train",))
    objective = _configure(objective, keys.train, ("train",))
    named = _checked_together(sources)
    _check_hygiene(keys, named, kinds)
    return Job(
        name=keys.name or file.stem,
        file=file,
        overrides=overrides,
        kind=keys.kind,
        kinds={name: _configure(kind, values, ()) for name, kind in kinds.items()},
        model=keys.model,
        seq_len=keys.seq_len,
        seed=keys.seed,
        sources=tuple(source for source in named if source.role != "exclude"),
        excluded=tuple(source for source in named if source.role == "exclude"),
        augment=tuple(_augmentation(entry, ("augment", i), folder) for i, entry in enumerate(keys.augment)),
        holdout=keys.holdout,
        dedup=keys.dedup or main.plugin.dedup,
        decontaminate=keys.decontaminate,
        shuffle=keys.shuffle,
        objective=objective,
        training=training.model_copy(update={"lr": training.lr or objective.plugin.lr}),
        execution=execution,
        ray=keys.ray,
        gate=keys.gate and _gate(keys.gate, objective),
        schedule=keys.schedule,
        notify=keys.notify,
        raw_values=redact_values(values),
    )


def _gate(gate: Gate, objective: PluginRef[Any]) -> Gate:
    known = objective.plugin.metrics(objective.settings)
    metric = gate.metric or next(iter(known), "")
    if metric not in known:
        raise SettingError(
            ("gate", "metric"), f"this job has no metric '{metric}' to compare. {suggest(metric, known)}"
        )
    return gate.model_copy(update={"metric": metric})


def _configure(ref: PluginRef[Any], values: Mapping[str, Any], at: Key) -> PluginRef[Any]:
    """Give a plugin those of `values` that its `Settings` has."""
    parsed = parse_settings(ref.plugin.Settings, values, at).model_dump(mode="json")
    for key, field in ref.plugin.Settings.model_fields.items():
        for group in (mark.name for mark in field.metadata if isinstance(mark, PluginGroup)):
            # A bare name is imported only where it is used, so a machine that only prepares does without it.
            if isinstance(parsed[key], dict):
                parsed[key] = PluginRef.from_spec(group, parsed[key], ref.folder, (*at, key)).spec
    return replace(ref, values=parsed)


def _kinds(values: Mapping[str, Any], folder: Path) -> dict[str, PluginRef[Any]]:
    if values.get("kind") is None:
        raise SettingError(("kind",), f"this key is required. {suggest('', list_installed('kind'))}")
    main = PluginRef[Any].find("kind", str(values["kind"]), folder, ("kind",))
    kinds = {main.name: main}
    sources = values.get("sources")
    for index, entry in enumerate(sources if isinstance(sources, list) else []):
        if isinstance(entry, dict) and entry.get("kind") is not None:
            at = ("sources", index, "kind")
            kind = PluginRef[Any].find("kind", str(entry["kind"]), folder, at)
            if kind.plugin.objective != main.plugin.objective:
                raise SettingError(at, f"{kind.name} and {main.name} are trained differently, so cannot mix.")
            kinds[kind.name] = kind
    return kinds


def _entry(entry: object, shorthand: str, at: Key) -> dict[str, Any]:
    if isinstance(entry, str):
        return {shorthand: entry}
    if not isinstance(entry, dict):
        raise SettingError(at, f"expected a mapping with the key '{shorthand}', not {entry!r}.")
    return entry


def _source(
    entry: object, at: Key, job: JobKeys, defaults: Mapping[str, Any], kinds: Mapping[str, PluginRef[Any]]
) -> JobSource:
    values = _entry(entry, "path", at)
    if "path" not in values:
        check_keys(values, [SourceKeys], at)
    keys = parse_settings(SourceKeys, values, at)
    kind = kinds[keys.kind or job.kind]
    reader = PluginRef[Any].find(
        "source",
        keys.use or reader_for(keys.path, kind.plugin.source, (*at, "path")),
        kind.folder,
        (*at, "use"),
    )
    check_keys(values, [SourceKeys, reader.plugin.Settings, kind.plugin.Options], at)
    if keys.role != "train" and keys.weight is not None:
        raise SettingError(
            (*at, "weight"), f"a source with `role: {keys.role}` is read whole, so has no weight."
        )
    return JobSource(
        name=keys.name or redact(keys.path),
        path=keys.path,
        role=keys.role,
        weight=keys.weight,
        max_invalid=job.max_invalid if keys.max_invalid is None else keys.max_invalid,
        max_depth=keys.max_depth,
        reader=_configure(reader, values, at),
        converter=PluginRef.from_spec("converter", keys.converter, kind.folder, (*at, "converter"))
        if keys.converter
        else None,
        kind=kind.name,
        options=parse_settings(kind.plugin.Options, {**defaults, **values}, at).model_dump(mode="json"),
    )


def reader_for(path: str, preferred: str | None, at: Key) -> str:
    """The kind's own source, or else the first that reads the scheme and serves any kind."""
    for name, source in load_installed("source", first=preferred):
        if scheme(path) in source.schemes and (name == preferred or source.general):
            return name
    raise SettingError(at, f"no installed source reads {scheme(path)}:// addresses.")


def _checked_together(sources: list[JobSource]) -> tuple[JobSource, ...]:
    training = [source for source in sources if source.role == "train"]
    reads = [(posixpath.normpath(s.path), s.reader, s.converter, s.options) for s in sources]
    named: list[JobSource] = []
    for index, source in enumerate(sources):
        at = ("sources", index)
        if reads[index] in reads[:index]:
            raise SettingError(at, f"{source.name} is listed twice. To see it more often, give it a weight.")
        if source.role == "train" and source.weight is None and any(s.weight for s in training):
            raise SettingError(at, "has no weight. Give `weight` on all training sources or on none.")
        if source.is_leased and len(training) > 1:
            raise SettingError(at, "is trained in rounds, so it must be the only training source.")
        # Reports are keyed by name, and two splits of one dataset have the same path.
        taken = any(source.name == other.name for other in named)
        named.append(replace(source, name=f"{source.name} ({index + 1})") if taken else source)
    return tuple(named)


def _check_hygiene(keys: JobKeys, sources: Sequence[JobSource], kinds: Mapping[str, PluginRef[Any]]) -> None:
    asked: list[Key] = [
        ("sources", n, "role") for n, source in enumerate(sources) if source.role == "exclude"
    ]
    if len(asked) == len(sources):
        raise SettingError(("sources",), "all have `role: exclude`, so there is nothing to prepare.")
    asked += [("dedup",)] * (keys.dedup == "near") + [("decontaminate",)] * keys.decontaminate
    for at in asked[:1]:
        for name in (name for name, kind in kinds.items() if not kind.plugin.has_prose):
            raise SettingError(at, f"this compares what records say, which the kind {name} does not offer.")
        if any(source.is_leased for source in sources):
            raise SettingError(at, "this needs all records at once, and a queue is trained in rounds.")


def _augmentation(entry: object, at: Key, folder: Path) -> Augmentation:
    values = _entry(entry, "use", at)
    keys = parse_settings(AugmentKeys, values, at)
    augmenter = PluginRef[Any].find("augmenter", keys.use, folder, (*at, "use"))
    check_keys(values, [AugmentKeys, augmenter.plugin.Settings], at)
    augmentation = Augmentation(_configure(augmenter, values, at), keys.variants)
    if keys.variants > 1 and not augmentation.random:
        raise SettingError((*at, "variants"), f"{keys.use} is not random, so its variants would be equal.")
    return augmentation
