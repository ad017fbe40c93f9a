"""Generates a model's replies to held-out prompts: on all ranks, and only those that are not cached."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from headrace.errors import JobError
from headrace.evaluation.examples import load_examples
from headrace.manifest import read_manifest
from headrace.models.resolve import find_model
from headrace.plugin.examples import Completion, Prompt
from headrace.settings.job import Training
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, to_store_path
from headrace.store.reply_cache import ReplyCache
from headrace.training.launch import launch
from headrace.workspace import Workspace, open_workspace

if TYPE_CHECKING:
    from headrace.training.builder import RunBuilder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerationConfig:
    """What a rank needs to generate its share of an evaluation's replies. It is sent as JSON."""

    store: str
    overrides: list[str]
    manifest: str
    model: str
    revision: str | None
    training: str
    """The `Training` to load the model with, as JSON."""
    weights: str


def complete_in_training(builder: "RunBuilder", prompts: Sequence[Prompt]) -> list[Completion]:
    """Return the completions by the weights of this moment. This is a collective."""
    ranks = builder.setup.ranks
    share = _take_share(prompts, ranks.rank, ranks.size)
    completions = [(share[index], completion) for index, completion in builder.complete_prompts(share)]
    by_prompt = dict(pair for pairs in ranks.gather_objects(completions) for pair in pairs)
    return [by_prompt[prompt] for prompt in prompts]


def complete_cached(
    workspace: Workspace, builder: "RunBuilder", manifest: StorePath, weights: str, prompts: Sequence[Prompt]
) -> list[Completion]:
    """Return the completions by a saved model, whose digest is `weights`. This starts the machine's ranks."""
    from headrace.models.precision import count_devices  # imports torch

    job, setup = workspace.job, builder.setup
    cache = _open_cache(workspace, manifest, weights)
    missing = [prompt for prompt in dict.fromkeys(prompts) if digest_value(prompt) not in cache]
    if prompts:
        log.info("Generating %d replies. %d are cached.", len(missing), len(set(prompts)) - len(missing))
    devices = min(job.execution.devices, count_devices(setup.device), len(missing))
    if devices > 1:
        config = GenerationConfig(
            store=str(workspace.store.root),
            overrides=list(job.overrides),
            manifest=str(manifest),
            model=setup.model.location,
            revision=setup.model.revision,
            training=setup.training.model_dump_json(),
            weights=weights,
        )
        log.info("Starting %d ranks to generate.", devices)
        one_node = replace(job, execution=job.execution.model_copy(update={"nodes": 1, "devices": devices}))
        launch(one_node, {"generate": asdict(config)})
        cache = _open_cache(workspace, manifest, weights)
        if any(digest_value(prompt) not in cache for prompt in missing):
            raise JobError(f"{job.file} has changed since this command began. Run it again.")
    elif missing:
        _fill_cache(cache, builder, missing)
    return [cache[digest_value(prompt)] for prompt in prompts]


def run_generation_rank(config: GenerationConfig, job_file: str) -> None:
    """Add this rank's share of the missing replies to the cache. Each rank holds the whole model."""
    from headrace.training.builder import RunBuilder  # imports torch

    with open_workspace(job_file, config.store, config.overrides, 1, protect_from_gc=False) as workspace:
        manifest = to_store_path(config.manifest)
        model = find_model(config.model, workspace.job.folder, config.revision)
        builder = RunBuilder(
            workspace, manifest, model, Training.model_validate_json(config.training), may_shard=False
        )
        cache, ranks = _open_cache(workspace, manifest, config.weights), builder.setup.ranks
        prompts = load_examples(workspace, manifest).prompts
        missing = ranks.broadcast([prompt for prompt in prompts if digest_value(prompt) not in cache])
        _fill_cache(cache, builder, _take_share(missing, ranks.rank, ranks.size))


def _take_share(prompts: Sequence[Prompt], rank: int, size: int) -> list[Prompt]:
    """Return one rank's distinct prompts. They are dealt in sorted order, so ranks get a like mix."""
    return sorted(set(prompts))[rank::size]


def _open_cache(workspace: Workspace, manifest: StorePath, weights: str) -> ReplyCache[Completion]:
    """Open a model's cache. The recipe's other keys change the prompts, and so the keys within the cache."""
    contents = read_manifest(manifest)[1]
    recipe = contents.recipes[contents.kind]
    decoding = [recipe.get(key) for key in ("vocabulary", "stops", "processor")]
    return ReplyCache(workspace.store, (weights, decoding), Completion)


def _fill_cache(cache: ReplyCache[Completion], builder: "RunBuilder", prompts: Sequence[Prompt]) -> None:
    with cache:
        for index, completion in builder.complete_prompts(prompts):
            cache[digest_value(prompts[index])] = completion
