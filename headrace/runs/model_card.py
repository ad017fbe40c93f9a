"""The model card: a README.md in a model's folder that says how it was trained, and on what."""

import logging
import math
from typing import Any

import yaml

from headrace.manifest import read_manifest
from headrace.models import Model
from headrace.progress import SilentTqdm
from headrace.runs.history import history_of
from headrace.runs.run import read_run_file
from headrace.runs.run_record import RunRecord
from headrace.scores import strip_quotes
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, write_file
from headrace.strings.escape import code_block, escape_markdown
from headrace.strings.references import conceal
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


def write_model_card(workspace: Workspace, manifest: StorePath, record: RunRecord) -> None:
    """Write a finished run's card, with its job, starting point, data, metrics and the gate's decision."""
    job = workspace.job
    path = history_of(workspace).model(record.run) / "README.md"
    run_file = read_run_file(path.parent.parent)
    assert run_file is not None, f"{path.parent} has no run.json beside it"
    if path.exists() and run_file["job"] != job.name:
        return  # two jobs have asked for the same run, and the card describes the one that trained it
    sources = {
        source.name: {
            "digest": digest_value([entry.shard for entry in source.shards]),
            "read": source.account.read,
            "kept": source.account.kept,
            "held_out": source.account.held_out,
            "dropped": source.account.dropped,
            "tokens": source.tokens,
        }
        for source in read_manifest(manifest)[1].sources
    }
    lineage = {
        "run": record.run,
        "base_weights": run_file["weights"],
        "started_from": run_file.get("started_from") or job.model,
    }
    metrics = {
        phase: {name: value for name, value in strip_quotes(record.metrics[phase]).items() if name != "files"}
        for phase in ("before", "after")
    }
    sections = {
        "Job": job.raw_values,
        "Run": lineage,
        "Data": {"manifest": manifest.stem, "sources": sources},
        "Metrics": metrics,
    }
    text = f"---\n{_build_front_matter(workspace, path.parent, record)}\n---\n\n"
    text += f"# {escape_markdown(job.name)}\n\n"
    text += f"Trained by Headrace for {record.steps:,} steps, on {record.time:%Y-%m-%d}.\n"
    if record.gate_result or record.hold:
        text += f"\n{code_block(record.explain())}"  # it may hold the name of a source
    for title, values in sections.items():
        body = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        text += f"\n## {title}\n\n{code_block(body, 'yaml')}"
    write_file(path, conceal(text).encode(), durable=True)


def _build_front_matter(workspace: Workspace, folder: StorePath, record: RunRecord) -> str:
    """Return the card's metadata for the hub: the base model, its licence, the library and the scores."""
    from huggingface_hub import EvalResult, ModelCardData

    job, base = workspace.job, workspace.base_model
    inherited = _read_front_matter(base)
    library, task = "transformers", "text-generation"
    if (folder / "modules.json").exists():
        library, task = "sentence-transformers", "sentence-similarity"
    elif job.kind == "reranking":
        library, task = "sentence-transformers", "text-ranking"
    elif not (folder / "generation_config.json").exists() or job.kind == "music":
        library, task = "headrace", "other"
    elif any((folder / f"{name}_config.json").exists() for name in ("processor", "preprocessor")):
        task = "image-text-to-text"
    scores = [
        EvalResult(task, "held-out", f"{job.name}, held out", name, value)
        for name, value in record.metrics["after"].items()
        if isinstance(value, float) and math.isfinite(value)
    ]
    # The hub refuses a base model that is not one of its own. A folder's card may name the one behind it.
    is_named = base.revision and conceal(base.name) == base.name
    data = ModelCardData(
        base_model=base.name if is_named else inherited.get("base_model"),
        library_name=library,
        pipeline_tag=task,
        tags=["headrace"],
        metrics=[score.metric_type for score in scores] or None,
        model_name=job.name,
        eval_results=scores or None,
        license=inherited.get("license"),
        license_name=inherited.get("license_name"),
        license_link=inherited.get("license_link"),
    )
    return data.to_yaml()


def _read_front_matter(model: Model) -> dict[str, Any]:
    """Return the metadata of a model's card. One that cannot be read only warns, as the run is done."""
    from huggingface_hub import hf_hub_download, metadata_load
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        if model.revision:
            return (
                metadata_load(
                    hf_hub_download(model.name, "README.md", revision=model.revision, tqdm_class=SilentTqdm)
                )
                or {}
            )
        return metadata_load(model.folder / "README.md") or {}
    except Exception as error:
        if not isinstance(error, RemoteEntryNotFoundError) and (
            model.revision or type(error) is not FileNotFoundError
        ):
            log.warning(
                "The card of %s cannot be read, so the new model's has no licence: %r", model.name, error
            )
        return {}
