"""The model card: a README.md in a model's folder that says how it was trained, and on what."""

import yaml

from headrace.manifest import read_manifest
from headrace.runs.history import RunRecord, history_of
from headrace.runs.run import read_run_file
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, write_file
from headrace.strings.escape import code_block, escape_markdown
from headrace.workspace import Workspace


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
        phase: {name: value for name, value in record.metrics[phase].items() if name != "files"}
        for phase in ("before", "after")
    }
    sections = {
        "Job": job.raw_values,
        "Run": lineage,
        "Data": {"manifest": manifest.stem, "sources": sources},
        "Metrics": metrics,
    }
    text = f"# {escape_markdown(job.name)}\n\n"
    text += f"Trained by Headrace for {record.steps:,} steps, on {record.time:%Y-%m-%d}.\n"
    if record.gate_result or record.hold:
        text += f"\n{code_block(record.explain())}"  # it may hold the name of a source
    for title, values in sections.items():
        body = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        text += f"\n## {title}\n\n{code_block(body, 'yaml')}"
    write_file(path, text.encode(), durable=True)
