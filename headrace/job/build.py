"""Validates a job's raw keys and builds the `Job`, giving each plugin the keys that its `Settings` has."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.job.carried import read_origin
from headrace.job.combinations import (
    check_cadence,
    check_queue,
    check_sampling,
    check_sharding,
    check_text_comparison,
    check_validation,
)
from headrace.job.exports import build_exports
from headrace.job.gate import build_gate
from headrace.job.interpolation import interpolate
from headrace.job.job import Augmentation, Job, JobSource
from headrace.job.scorers import build_scorers, list_metrics
from headrace.plugin.registry import PluginRef, list_installed, load_installed
from headrace.plugin.sampling import HasPrompts
from headrace.settings.base import Key, SettingError, Settings, check_keys, parse_settings, suggest
from headrace.settings.job import AugmentKeys, Cadence, Execution, JobKeys, SourceKeys, Training
from headrace.settings.plugin_spec import PluginGroup
from headrace.strings.urls import redact, redact_values, scheme

# Release 0.1.0 did not have these keys, so a plugin may have one of the same name. It then keeps it.
_LATER_KEYS = (
    "scorers",
    "keep",
    "patience",
    "max_new_tokens",
    "filters",
    "where",
    "ignore",
    "export",
    "time_limit",
    "save_precision",
    "replay",
    "update_share",
    "min_new",
    "full_every",
    "precision",
    "quantize",
    "optimizer",
    "holdout_by",
    "expect",
)


def build_job(written: Mapping[str, Any], file: Path, overrides: tuple[str, ...]) -> Job:
    """Build a job from the values of its file, or raise `SettingError` for the first bad key."""
    unresolved: list[SettingError] = []
    values = interpolate(dict(written), unresolved)
    try:
        return replace(_build_job(values, written, file, overrides), unresolved=tuple(unresolved))
    except SettingError as error:  # a reference that has stayed as text may be the cause
        raise next((each for each in unresolved if each.key[:2] == error.key[:2]), error) from None


def _build_job(
    values: Mapping[str, Any], written: Mapping[str, Any], file: Path, overrides: tuple[str, ...]
) -> Job:
    folder = file.parent
    values = _apply_variant(values, folder)
    kinds = _find_kinds(values, folder)
    plugins = [kind.plugin for kind in kinds.values()]
    check_keys(values, [JobKeys, *(p.Settings for p in plugins), *(p.Options for p in plugins)], ())
    # The gate has several forms, so `build_gate` validates it, and can name the key at fault.
    given = {key: value for key, value in values.items() if value is not None and key != "gate"}
    models = [model for plugin in plugins for model in (plugin.Settings, plugin.Options)]
    keys = parse_settings(JobKeys, _without_keys_of(models, given), ())
    for plugin in plugins:
        parse_settings(plugin.Options, values, ())

    sources = [
        _build_source(entry, written["sources"][i], ("sources", i), keys, values, kinds)
        for i, entry in enumerate(keys.sources)
    ]
    main_kind = kinds[keys.kind]
    at = ("train", "objective")
    objective_name = parse_settings(
        Training, {"objective": keys.train.get("objective")}, ("train",)
    ).objective
    objective = PluginRef[Any].find("objective", objective_name or main_kind.plugin.objective, folder, at)
    if not objective.plugin.needs <= main_kind.plugin.batch_keys:
        raise SettingError(at, f"{objective.name} cannot train the kind {main_kind.name}.")
    engine_keys = _without_keys_of([objective.plugin.Settings], keys.train)
    training = parse_settings(Training, engine_keys, ("train",))
    execution = parse_settings(Execution, engine_keys, ("train",))
    cadence = parse_settings(Cadence, engine_keys, ("train",))
    check_cadence(sources, training, cadence)
    check_queue(sources, training, execution)
    check_sharding(training, execution)
    check_keys(keys.train, [Training, Cadence, Execution, objective.plugin.Settings], ("train",))
    objective = _configure(objective, keys.train, ("train",))
    named = _check_and_name_sources(sources)
    check_text_comparison(keys, named, kinds)
    scorers = build_scorers(keys.scorers, main_kind, objective, folder)
    if training.validates:
        check_validation(training, keys, named)
    default_lr = (training.lora and objective.plugin.lora_lr) or objective.plugin.lr
    is_sampled = issubclass(main_kind.plugin, HasPrompts)
    job = Job(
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
        filters=tuple(
            PluginRef.from_spec("filter", spec, folder, ("filters", i)) for i, spec in enumerate(keys.filters)
        ),
        augment=tuple(
            _build_augmentation(entry, ("augment", i), folder) for i, entry in enumerate(keys.augment)
        ),
        holdout=keys.holdout,
        holdout_by=keys.holdout_by,
        dedup=keys.dedup or main_kind.plugin.dedup,
        decontaminate=keys.decontaminate,
        shuffle=keys.shuffle,
        objective=objective,
        training=training.model_copy(update={"lr": training.lr or default_lr}),
        cadence=cadence,
        execution=execution,
        ray=keys.ray,
        scorers=scorers,
        gate=build_gate(values.get("gate"), list_metrics(scorers, objective, is_sampled=is_sampled), named),
        schedule=keys.schedule,
        notify=keys.notify,
        time_limit=keys.time_limit,
        exports=build_exports(keys.export, folder),
        raw_values=redact_values(written),
        origin=read_origin(folder),
    )
    check_sampling(job)
    return job


def _without_keys_of(models: Sequence[type[Settings]], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` without those of `_LATER_KEYS` that one of the plugins' `models` has."""
    claimed = {key for key in _LATER_KEYS for model in models if key in model.model_fields}
    return {key: value for key, value in values.items() if key not in claimed}


def _configure(ref: PluginRef[Any], values: Mapping[str, Any], at: Key) -> PluginRef[Any]:
    """Give a plugin those of `values` that its `Settings` has."""
    parsed = parse_settings(ref.plugin.Settings, values, at).model_dump(mode="json")
    for key, field in ref.plugin.Settings.model_fields.items():
        for group in (mark.name for mark in field.metadata if isinstance(mark, PluginGroup)):
            # A bare name is imported only where it is used, so a machine that only prepares does without it.
            if isinstance(parsed[key], dict):
                parsed[key] = PluginRef.from_spec(group, parsed[key], ref.folder, (*at, key)).spec
    return replace(ref, values=parsed)


def _apply_variant(values: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """Return the values with the kind that the job's other keys select, as `sample` does for rollouts."""
    kind = values.get("kind")
    variants = PluginRef[Any].find("kind", str(kind), folder, ("kind",)).plugin.variants if kind else {}
    selected = [variant for key, variant in variants.items() if values.get(key) is not None]
    if selected:
        return {**values, "kind": selected[0]}
    return {key: value for key, value in values.items() if key not in variants}  # null turns a variant off


def _find_kinds(values: Mapping[str, Any], folder: Path) -> dict[str, PluginRef[Any]]:
    """Find the job's kind, and every other kind that a source names."""
    if values.get("kind") is None:
        raise SettingError(("kind",), f"this key is required. {suggest('', list_installed('kind'))}")
    main_kind = PluginRef[Any].find("kind", str(values["kind"]), folder, ("kind",))
    kinds = {main_kind.name: main_kind}
    sources = values.get("sources")
    for index, entry in enumerate(sources if isinstance(sources, list) else []):
        if isinstance(entry, dict) and entry.get("kind") is not None:
            at = ("sources", index, "kind")
            kind = PluginRef[Any].find("kind", str(entry["kind"]), folder, at)
            if kind.plugin.objective != main_kind.plugin.objective:
                raise SettingError(
                    at, f"{kind.name} and {main_kind.name} are trained differently, so cannot mix."
                )
            kinds[kind.name] = kind
    return kinds


def _expand_shorthand(entry: object, shorthand: str, at: Key) -> dict[str, Any]:
    """Return a list entry as a mapping. A bare string stands for `{shorthand: string}`."""
    if isinstance(entry, str):
        return {shorthand: entry}
    if not isinstance(entry, dict):
        raise SettingError(at, f"expected a mapping with the key '{shorthand}', not {entry!r}.")
    return entry


def _build_source(
    entry: object,
    written: Any,
    at: Key,
    job: JobKeys,
    defaults: Mapping[str, Any],
    kinds: Mapping[str, PluginRef[Any]],
) -> JobSource:
    """Validate one entry of `sources`. `defaults` are the job's top-level values, for the kind's options."""
    values = _expand_shorthand(entry, "path", at)
    if "path" not in values:
        check_keys(values, [SourceKeys], at)
    keys = parse_settings(SourceKeys, {key: values[key] for key in values if key not in _LATER_KEYS}, at)
    kind = kinds[keys.kind or job.kind]
    reader = PluginRef[Any].find(
        "source",
        keys.use or find_reader(keys.path, kind.plugin.source, (*at, "path")),
        kind.folder,
        (*at, "use"),
    )
    check_keys(values, [SourceKeys, reader.plugin.Settings, kind.plugin.Options], at)
    keys = parse_settings(
        SourceKeys, _without_keys_of([reader.plugin.Settings, kind.plugin.Options], values), at
    )
    options = parse_settings(kind.plugin.Options, {**defaults, **values}, at)
    if keys.role != "train" and keys.weight is not None:
        raise SettingError(
            (*at, "weight"), f"a source with `role: {keys.role}` is read whole, so has no weight."
        )
    shown_path = redact(str(_expand_shorthand(written, "path", at)["path"]))
    return JobSource(
        name=keys.name or shown_path,
        path=keys.path,
        shown_path=shown_path,
        role=keys.role,
        weight=keys.weight,
        max_invalid=job.max_invalid if keys.max_invalid is None else keys.max_invalid,
        max_depth=keys.max_depth,
        expect=keys.expect,
        reader=_configure(reader, values, at),
        converter=PluginRef.from_spec("converter", keys.converter, kind.folder, (*at, "converter"))
        if keys.converter
        else None,
        kind=kind.name,
        options=kind.plugin.load_options(options, kind.folder or Path()).model_dump(mode="json"),
        where=keys.where,
        ignore=keys.ignore,
        has_own_fields=bool(values.get("fields")),
    )


def find_reader(path: str, preferred: str | None, at: Key) -> str:
    """Return the source plugin for a path: the kind's `preferred` one, or else the first general one."""
    for name, source in load_installed("source", first=preferred):
        if scheme(path) in source.schemes and (name == preferred or source.general):
            return name
    raise SettingError(at, f"no installed source reads {scheme(path)}:// addresses.")


def _check_and_name_sources(sources: list[JobSource]) -> tuple[JobSource, ...]:
    """Check the rules that span several sources, and make their names unique."""
    training = [source for source in sources if source.role == "train"]
    reads = [(posixpath.normpath(s.path), s.reader, s.converter, s.options, s.where) for s in sources]
    named: list[JobSource] = []
    for index, source in enumerate(sources):
        at = ("sources", index)
        if reads[index] in reads[:index]:
            raise SettingError(at, f"{source.name} is listed twice. To see it more often, give it a weight.")
        if source.role == "train" and source.weight is None and any(s.weight for s in training):
            raise SettingError(at, "has no weight. Give `weight` on all training sources or on none.")
        if source.is_leased and len(training) > 1:
            raise SettingError(at, "is trained in rounds, so it must be the only training source.")
        if source.expect.model_fields_set and (source.is_leased or source.role == "exclude"):
            raise SettingError(
                (*at, "expect"), "a queue or a source with `role: exclude` has no nightly counts."
            )
        # Reports are keyed by name, and two splits of one dataset have the same path.
        is_name_taken = any(source.name == other.name for other in named)
        named.append(replace(source, name=f"{source.name} ({index + 1})") if is_name_taken else source)
    return tuple(named)


def _build_augmentation(entry: object, at: Key, folder: Path) -> Augmentation:
    values = _expand_shorthand(entry, "use", at)
    keys = parse_settings(AugmentKeys, values, at)
    augmenter = PluginRef[Any].find("augmenter", keys.use, folder, (*at, "use"))
    check_keys(values, [AugmentKeys, augmenter.plugin.Settings], at)
    augmentation = Augmentation(_configure(augmenter, values, at), keys.variants)
    if keys.variants > 1 and not augmentation.is_random:
        raise SettingError((*at, "variants"), f"{keys.use} is not random, so its variants would be equal.")
    return augmentation
