"""Works out the result of `headrace plan`: a job's memory, and that of the settings which would save some."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypedDict

from headrace.errors import CorruptFileError, JobError
from headrace.job import Job
from headrace.job.file import load_job
from headrace.manifest import manifest_path, read_manifest
from headrace.models.memory import MemoryPlan
from headrace.models.precision import count_devices, find_device_type, has_fast_bf16
from headrace.parallel.pool import Pool
from headrace.runs.history import history_of
from headrace.settings.job import Precision
from headrace.shards.groups import GroupReader
from headrace.store import Store
from headrace.store.paths import DEFAULT_STORE, to_store_path
from headrace.training.planning import plan_memory
from headrace.workspace import Workspace

_MIN_SEQ_LEN = 256
_MIN_MEMORY = 1 << 20
_MAX_GROUPS_READ = 16


class Alternative(TypedDict):
    """Other settings for a job."""

    set: list[str]
    """The values for `--set`."""
    peak_bytes: int
    min_bytes: int
    fits: bool


class PlanResult(TypedDict):
    """The result of `headrace plan`. docs/reference/commands.md describes the keys."""

    peak_bytes: int
    fits: bool
    memory_bytes: int
    min_bytes: int
    parts: dict[str, int]
    scoring_bytes: int
    scores_by_layer: bool
    device: str
    ranks: int
    precision: Precision
    parameters: int
    passes: str
    sample_tokens: int
    is_prepared: bool
    alternatives: list[Alternative]


def plan_job(job_file: str, overrides: Sequence[str], store: str | None, memory: int | None) -> PlanResult:
    """Plan the job for devices with `memory` bytes, or for this machine's. Nothing is written."""
    if memory and memory < _MIN_MEMORY:
        raise JobError(f"--memory: that is {memory:,} bytes. Give a unit, as in --memory 24GiB.")
    job = replace(load_job(job_file, overrides), store_root=to_store_path(store) if store else None)
    device_type, longest = find_device_type(job.execution.device), _find_longest_sample(job, store)
    if not (memory or count_devices(device_type)):
        raise JobError(
            "train.device: there is no GPU here. Say how much memory one has, as in --memory 24GiB."
        )
    model = job.base_model

    def plan_with(settings: Sequence[str]) -> MemoryPlan:
        variant = load_job(job_file, [*overrides, *settings])
        plan = plan_memory(variant, model, variant.training, device_type, memory)
        if plan is None:
            raise JobError(
                f"{job.model} cannot be planned for. That needs a built-in objective, and a model that "
                "`transformers` builds for it from config.json alone."
            )
        tokens = min(plan.workload.sample_tokens, longest or plan.workload.sample_tokens)
        return replace(plan, workload=replace(plan.workload, sample_tokens=tokens))

    plan, alternatives = plan_with([]), list[Alternative]()
    for settings in _list_savings(plan):
        with suppress(JobError):  # the job's other keys rule it out
            other = plan_with(settings)
            # Each must save something beside the job, and beside the earlier ones that it adds to.
            earlier = (each["min_bytes"] for each in alternatives if set(each["set"]) < set(settings))
            if other.min_bytes < min([plan.min_bytes, *earlier]):
                alternatives.append(_describe(settings, other))
    thriftiest = min(alternatives, key=lambda each: each["min_bytes"])["set"] if alternatives else []
    seq_len = plan.workload.sample_tokens // 2
    while seq_len >= _MIN_SEQ_LEN and not (plan.fits or any(each["fits"] for each in alternatives)):
        other = plan_with(settings := [*thriftiest, f"seq_len={seq_len}"])
        if other.fits:
            alternatives.append(_describe(settings, other))
        seq_len //= 2
    return {
        "peak_bytes": plan.peak_bytes,
        "fits": plan.fits,
        "memory_bytes": plan.capacity,
        "min_bytes": plan.min_bytes,
        "parts": plan.parts,
        "scoring_bytes": plan.scoring_bytes,
        "scores_by_layer": plan.scores_by_layer,
        "device": device_type,
        "ranks": job.execution.world_size,
        "precision": plan.precision,
        "parameters": plan.workload.shape.weights,
        "passes": str(plan.passes),
        "sample_tokens": plan.workload.sample_tokens,
        "is_prepared": longest is not None,
        "alternatives": alternatives,
    }


def _describe(settings: list[str], plan: MemoryPlan) -> Alternative:
    return {"set": settings, "peak_bytes": plan.peak_bytes, "min_bytes": plan.min_bytes, "fits": plan.fits}


def _list_savings(plan: MemoryPlan) -> Iterator[list[str]]:
    """Yield settings that may need less memory. Those that change the result least come first."""
    training, execution, workload = plan.training, plan.execution, plan.workload
    # These change nothing but speed, or only the rounding, so all that follow have them too.
    free = ["train.micro_rows=null"] * bool(execution.micro_rows)
    free += ["train.activation_checkpointing=true"] * (not execution.may_checkpoint)
    free += ["train.gradient_cache=true"] * workload.holds_step
    if free:
        yield free
    if plan.precision == "fp32" and (plan.device_type == "cuda" or has_fast_bf16("cpu")):
        yield (free := [*free, "train.precision=auto"])
    is_sharded = execution.parallel == "fsdp"
    if execution.world_size > 1 and not is_sharded:
        yield [*free, "train.parallel=fsdp"]
    if not training.lora:
        yield [*free, "train.optimizer=adamw_8bit"]
    if workload.takes_lora:
        adapter = ["train.lora.rank=16"] * (not training.lora)
        if adapter:
            yield [*free, *adapter]
        yield [*free, *adapter, "train.quantize=nf4", *["train.parallel=ddp"] * is_sharded]


def _find_longest_sample(job: Job, store: str | None) -> int | None:
    """Return the tokens of the longest sample that the job last prepared, or None if that is not known."""
    root = to_store_path(store or job.folder / DEFAULT_STORE)
    if job.leased_source or not (root / "objects").is_dir():
        return None
    workspace = Workspace(job, Store.at(root), Pool(1))
    preparation = history_of(workspace).preparation()
    if not preparation:
        return None
    with suppress(JobError, CorruptFileError):  # the preparation may have been freed
        manifest = read_manifest(manifest_path(workspace.store, preparation.manifest))[1]
        groups = [*manifest.groups("train"), *manifest.groups("held_out")]
        is_same = all(
            preparation.settings.get(key) == job.raw_values.get(key) for key in ("seq_len", "model")
        )
        counts_tokens = manifest.capacity > 1  # a retrieval sample has the length 1
        if is_same and counts_tokens and 0 < len(groups) <= _MAX_GROUPS_READ:
            return max(int(GroupReader(workspace.store, group).lengths.max()) for group in groups)
    return None
