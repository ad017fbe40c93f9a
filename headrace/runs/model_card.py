"""A model's card: the README in its folder."""

from collections.abc import Mapping
from typing import Any

import yaml

from headrace.manifest import read_manifest
from headrace.runs.history import RunRecord, history_of
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, write_file
from headrace.strings.escape import code_block
from headrace.workspace import Workspace


def write_model_card(
    workspace: Workspace, manifest: StorePath, record: RunRecord, run: Mapping[str, Any]
) -> None:
    """`run` is the content of its run.json."""
    card = history_of(workspace).model(record.run) / "README.md"
    if card.exists() and run["job"] != workspace.job.name:
        return  # two jobs have asked for the same run, and the card is the first one's
    job, sources = workspace.job, read_manifest(manifest)[1].sources
    data = {
        source.name: {
            "digest": digest_value([entry.shard for entry in source.shards]),
            **{name: getattr(source.account, name) for name in ("read", "kept", "held_out", "dropped")},
            "tokens": source.tokens,
        }
        for source in sources
    }
    origin = {
        "run": record.run,
        "base_weights": run["weights"],
        "started_from": run.get("started_from") or job.model,
    }
    metrics = {
        when: {k: v for k, v in record.metrics[when].items() if k != "files"} for when in ("before", "after")
    }
    sections = {
        "Job": job.raw_values,
        "Run": origin,
        "Data": {"manifest": manifest.stem, "sources": data},
        "Metrics": metrics,
    }
    text = f"# {job.name}\n\nTrained by Headrace for {record.steps:,} steps, on {record.time:%Y-%m-%d}.\n"
    if record.verdict:
        text += f"\nThe gate {'passed' if record.verdict.passed else 'refused'} it: {record.verdict}.\n"
    for title, values in sections.items():
        body = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        text += f"\n## {title}\n\n{code_block(body, 'yaml')}"
    write_file(card, text.encode(), durable=True)
