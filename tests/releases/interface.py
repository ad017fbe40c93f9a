"""Lists what programs may rely on, a fact to a line. docs/reference/plugins.md says the same in words."""

import dataclasses
import inspect
from importlib import import_module
from typing import get_args

from pydantic import BaseModel
from pydantic_core import to_json

import headrace.plugin
from headrace.cli.app import app
from headrace.cli.schema.keys import iter_key_groups
from headrace.plugin.registry import GROUPS, list_installed

WHOLE = {
    "headrace": "JobError load",
    "headrace.plugin": " ".join(headrace.plugin.__all__),
    "headrace.flows.pipeline": "prepare train pipeline evaluate export sweep",
    "headrace.training.learner": "Learner Scoring Setup Term",
    "headrace.plugins.language.documents": "Document",
    "headrace.plugins.chat.conversation": "Call Conversation Image Message",
    "headrace.plugins.music.records": "Example Track",
}
BUILT_IN_ONLY = {
    "Kind": "bucketed check dialogue has_dialogue lengths load_options named_group score select token_counts "
    "unbundle check_rewritten is_opt_in variants yields_in_mixtures",
    "Objective": "lora_lr measures_reply_length reference relative_metrics reward_scorer workload",
    "Scorer": "check_ready is_batched rate_answers read_inputs submetrics summarize_answers",
    "Exporter": "check_order converts holds_model",
    "Release": "conversions is_continued load_held_out",
    "Setup": "find_base_model find_named_reference has_narrow_weights is_sharded load_options passes purpose",
    "Term": "gradients",
    "Augmenter": "augment_last",
    "Source": "edit leases queue",
    "Learner": "complete_prompts layout prepare_round prepare_run sample_replies",
    "Origin": "may_contain",
    "JobError": "exit_code retry",
    "Conversation": "has_images map_strings reply_indices dialogue_texts strings",
    "Message": "is_trained",
}
IN_PART = {
    "headrace.trainer.Trainer": "__init__",
    "headrace.plugins.text.kind.Text": "parse",
    "headrace.plugins.music.model.MusicModel": "",
    "headrace.loader.Loader": "load_state_dict seek state_dict steps",
    "headrace.job.Job": "base_model folder name seed seq_len",
    "headrace.models.Model": "config folder name with_weights",
    "headrace.store.Store": "get put",
    "headrace.manifest.Manifest": "capacity kind recipes",
    "headrace.manifest.SourceEntry": "name",
    "headrace.plans.plan.Row": "epoch samples seed source targets",
    "headrace.shards.Shard": "column tokens value",
    "headrace.training.ranks.Ranks": "lacking rank size",
    "headrace.scores.Scores": "add",
}


def facts():
    return sorted({*_python(), *_flags(), *_keys()})


def _python():
    for module, names in WHOLE.items():
        for name in names.split():
            found = getattr(import_module(module), name)
            if not inspect.isclass(found):
                yield from _callable(f"{module}.{name}", getattr(found, "fn", found))
            elif found.__module__.startswith("headrace"):
                own = (m for c in found.__mro__ if c.__module__.startswith("headrace") for m in _members(c))
                hidden = BUILT_IN_ONLY.get(name, "").split()
                kept = {m for m in own if not m.startswith(("_", "model_")) and m not in hidden}
                yield from _class(f"{module}.{name}", found, kept)
                if dataclasses.is_dataclass(found) or hasattr(found, "__struct_fields__"):
                    constructor = _callable(f"{module}.{name}", found)
                    yield from (fact for fact in constructor if not any(f"{m})" in fact for m in hidden))
    for path, members in IN_PART.items():
        module, _, name = path.rpartition(".")
        yield from _class(path, getattr(import_module(module), name), members.split())


def _members(cls):
    return {*vars(cls), *inspect.get_annotations(cls)}


def _class(path, cls, wanted):
    yield path
    for name in wanted:
        if any(name in _members(each) for each in cls.__mro__):
            member = getattr(cls, name, None)
            yield from _callable(f"{path}.{name}", None if inspect.isclass(member) else member)


def _callable(path, function):
    yield path
    if inspect.isfunction(function) or inspect.ismethod(function) or inspect.isclass(function):
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items()):
            yield f"{path}({name})" if each.kind is each.KEYWORD_ONLY else f"{path}({place}: {name})"
            if each.default is not each.empty:
                yield f"{path}({name}) is optional"


def _flags():
    for name in app:
        if not name.startswith("-"):  # cyclopts lists --help and --version as commands
            arguments = app[name].assemble_argument_collection().filter_by(show=True)
            flags = [*app[name].help_flags, *(flag for argument in arguments for flag in argument.names)]
            yield from (f"headrace {name} {flag}" for flag in flags)


def _keys():
    yield from (f"{group} {name}" for group in GROUPS for name in list_installed(group))
    for keys in iter_key_groups():
        yield from _fields(f"key of {' '.join(keys.owner or ['the engine'])}: {keys.section}", keys.model)


def _fields(path, model):
    for name, field in model.model_fields.items():
        yield f"{path}.{field.alias or name}"
        if not field.is_required():
            default = field.get_default(call_default_factory=True)
            shown = "{}" if isinstance(default, BaseModel) else to_json(default).decode()
            yield f"{path}.{field.alias or name} = {shown}"
        for inner in (field.annotation, *get_args(field.annotation)):
            if inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from _fields(f"{path}.{name}", inner)
