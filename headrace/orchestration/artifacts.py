"""The artifacts that a flow run shows in Prefect's UI. Users' text appears only as code."""

import base64
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from textwrap import fill

from prefect import artifacts

from headrace.manifest import read_manifest
from headrace.reports.page import plot_run_curves
from headrace.reports.results import PrepareResult, SweepResult, TrainResult
from headrace.reports.samples import iter_samples
from headrace.reports.templates import shorten
from headrace.shards.unread import NOTE_PREFIX
from headrace.store.paths import to_store_path
from headrace.strings.escape import code_block, inline_code
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_SAMPLES_PER_SOURCE = 2
_MAX_SOURCES = 20
_MAX_SEGMENTS = 40


def publish_preparation(workspace: Workspace, result: PrepareResult) -> None:
    """Publish the account of records, and a few samples as the model sees them."""
    with _warn_on_error():
        records = _records_markdown(result)
        artifacts.create_markdown_artifact(records, _key(workspace, "records"), "The account of records")
        samples = _samples_markdown(workspace, result["manifest"])
        artifacts.create_markdown_artifact(
            samples, _key(workspace, "samples"), "Samples, as the model sees them"
        )


def publish_training(workspace: Workspace, result: TrainResult) -> None:
    """Publish the loss curve, and the gate's verdict with the held-out metrics."""
    with _warn_on_error():
        curve = plot_run_curves(to_store_path(result["model"]).parent, result["metrics"], result["steps"])[
            "loss"
        ]
        data_url = f"data:image/svg+xml;base64,{base64.b64encode(curve.encode()).decode()}"
        artifacts.create_image_artifact(data_url, _key(workspace, "loss"), "The training loss")

        artifacts.create_markdown_artifact(
            _gate_markdown(result), _key(workspace, "gate"), "The gate's verdict"
        )


def publish_sweep(workspace: Workspace, result: SweepResult) -> None:
    """Publish the ranking of a sweep's variants."""
    with _warn_on_error():
        table = [f"| Variant | {inline_code(result['metric'])} on the validation split |", "|---|---|"]
        for variant in result["variants"]:
            score = "failed" if variant["error"] else f"{variant['metrics'][result['metric']]:.4f}"
            table.append(f"| {inline_code(' '.join(variant['settings']))} | {score} |")
        artifacts.create_markdown_artifact(
            "\n".join(table), _key(workspace, "sweep"), "The variants, best first"
        )


def _gate_markdown(result: TrainResult) -> str:
    table = ["| Held out and unseen | Records | Base | Current | New |", "|---" * 5 + "|"]
    for row in result["comparison"]:
        # A scorer's name is the user's text.
        name = row["metric"] if re.fullmatch(r"[\w/@]+", row["metric"]) else inline_code(row["metric"])
        name += f" on {inline_code(row['source'])}" if row["source"] else ""
        scores = (
            "none" if score is None else f"{score:.4f}" for score in (row["base"], row["current"], row["new"])
        )
        table.append(f"| {name} | {row['records']:,} | {' | '.join(scores)} |")
    # A code block does not wrap, and a verdict is long.
    verdict = code_block("\n\n".join(map(fill, [result["verdict"], *result["warnings"]])))
    title = f"## {'Promoted' if result['promoted'] else 'Not promoted'}"
    return "\n".join([title, "", verdict, *(table if result["comparison"] else [])])


def _records_markdown(result: PrepareResult) -> str:
    table = ["| Source | Read | Kept | Held out | Dropped | Tokens | Trained |", "|---" * 7 + "|"]
    notes = [f"warning: {warning}" for warning in result["warnings"]]
    for name, source in result["sources"].items():
        records = source["records"]
        counts = records["read"], records["kept"], records["held_out"], sum(records["dropped"].values())
        cells = (f"{count:,}" for count in (*counts, source["tokens"], source["trained_tokens"]))
        table.append(f"| {inline_code(name)} | {' | '.join(cells)} |")
        drops = {f"dropped: {reason}": count for reason, count in records["dropped"].items()}
        unread = {NOTE_PREFIX + path: count for path, count in source["unread_keys"].items()}
        if details := drops | source["notes"] | unread:
            notes += [name, *(f"{count:>9,}  {detail}" for detail, count in details.items())]
    parts = "Parts: {built:,} built, {reused:,} reused.".format(**result["parts"])
    return "\n".join([*table, "", parts, "", code_block("\n".join(notes)) if notes else ""])


def _samples_markdown(workspace: Workspace, manifest_path: str) -> str:
    _, manifest = read_manifest(manifest_path)
    text = "Trained tokens are ⟦in brackets⟧.\n\n"
    for source in manifest.sources[:_MAX_SOURCES]:
        for sample in islice(iter_samples(workspace, manifest, [source]), _SAMPLES_PER_SOURCE):
            segments = sample.view.segments[:_MAX_SEGMENTS]
            spans = (f"⟦{shorten(span)}⟧" if is_trained else shorten(span) for span, is_trained in segments)
            text += code_block(f"{sample.record}\n\n{''.join(spans)}") + "\n"
    return text


@contextmanager
def _warn_on_error() -> Iterator[None]:
    """Turn an error into a warning, since no run should fail for want of an artifact."""
    try:
        yield
    except Exception as error:
        log.warning("An artifact was not saved, and the run goes on: %r", error)


def _key(workspace: Workspace, topic: str) -> str:
    """Return an artifact's key. The UI shows artifacts with the same key as one series."""
    return re.sub(r"[^a-z0-9]+", "-", f"{workspace.job.name} {topic}".lower()).strip("-")
