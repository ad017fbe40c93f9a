"""The artifacts that a flow run shows in Prefect's UI. Users' text appears only as code."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from textwrap import fill

from prefect import artifacts
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import ArtifactSort

from headrace.manifest import read_manifest
from headrace.reports import night
from headrace.reports.results import PrepareResult, RunResult, SweepResult, TrainResult
from headrace.reports.samples import iter_samples
from headrace.reports.templates import shorten
from headrace.shards.unread import NOTE_PREFIX
from headrace.strings.escape import code_block, inline_code
from headrace.strings.references import conceal
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_TOPICS = ("samples", "records", "gate", "night", "sweep")
_SAMPLES_PER_SOURCE = 2
_MAX_SOURCES = 20
_MAX_SEGMENTS = 40


def publish_preparation(workspace: Workspace, result: PrepareResult) -> None:
    """Publish the account of records, and a few samples as the model sees them."""
    with warn_on_error():
        _publish(workspace, "records", _records_markdown(result), "The account of records")
        samples = _samples_markdown(workspace, result["manifest"])
        _publish(workspace, "samples", samples, "Samples, as the model sees them")


def publish_verdict(workspace: Workspace, result: TrainResult) -> None:
    """Publish a new decision of the gate, with the held-out metrics."""
    with warn_on_error():
        _publish(workspace, "gate", _outcome_markdown(result), "The gate's verdict")


def publish_night(workspace: Workspace, result: RunResult, data: str) -> None:
    """Publish all that a pipeline has done. `data` is the sentence about its records."""
    with warn_on_error():
        facts = [data, *[night.describe_training(result)] * (result["outcome"] != "unchanged")]
        facts += [*map(night.describe_export, result["exports"]), f"Report: {result['report'] or 'none'}"]
        markdown = f"{_outcome_markdown(result)}\n\n{_paragraphs(facts)}"
        _publish(workspace, "night", markdown, f"{result['outcome'].capitalize()}: what this run has done")


def publish_sweep(workspace: Workspace, result: SweepResult) -> None:
    """Publish the ranking of a sweep's variants."""
    with warn_on_error():
        table = [f"| Variant | {inline_code(result['metric'])} on the validation split |", "|---|---|"]
        for variant in result["variants"]:
            score = "failed" if variant["error"] else f"{variant['metrics'][result['metric']]:.4f}"
            table.append(f"| {inline_code(' '.join(variant['settings']))} | {score} |")
        _publish(workspace, "sweep", "\n".join(table), "The variants, best first")


def remove_artifacts(workspace: Workspace, has_text: Callable[[str], object]) -> int:
    """Delete the job's artifacts of samples, and its others that have an erased text. Return how many."""
    removed = 0
    with get_client(sync_client=True) as client:
        for topic in _TOPICS:
            of_topic = ArtifactFilter.model_validate({"key": {"any_": [artifact_key(workspace, topic)]}})
            kept = 0
            while page := client.read_artifacts(
                artifact_filter=of_topic, sort=ArtifactSort.ID_DESC, offset=kept
            ):
                for artifact in page:
                    if topic == "samples" or has_text(str(artifact.data)):
                        client.delete_artifact(artifact.id)
                        removed += 1
                    else:
                        kept += 1
    return removed


def _publish(workspace: Workspace, topic: str, markdown: str, description: str) -> None:
    artifacts.create_markdown_artifact(conceal(markdown), artifact_key(workspace, topic), description)


def _paragraphs(texts: Iterable[str]) -> str:
    """Return texts as a code block, which does not wrap by itself. A path stays whole."""
    wrap = partial(fill, width=60, break_long_words=False, break_on_hyphens=False)
    return code_block("\n\n".join(wrap(conceal(text)) for text in texts))


def _outcome_markdown(result: TrainResult) -> str:
    title = f"## {result['outcome'].capitalize()}"
    text = (
        f"{title}\n\n{_paragraphs([night.describe_outcome(result), *result['warnings'], *result['notices']])}"
    )
    if result["outcome"] == "unchanged" or not result["comparison"]:
        return text
    table = ["| Held out and unseen | Records | Base | Current | New |", "|---" * 5 + "|"]
    for row in result["comparison"]:
        # A scorer's name is the user's text.
        name = row["metric"] if re.fullmatch(r"[\w/@]+", row["metric"]) else inline_code(row["metric"])
        name += f" on {inline_code(row['source'])}" if row["source"] else ""
        scores = (
            "none" if score is None else f"{score:.4f}" for score in (row["base"], row["current"], row["new"])
        )
        table.append(f"| {name} | {row['records']:,} | {' | '.join(scores)} |")
    return "\n".join([text, *table])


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
def warn_on_error() -> Iterator[None]:
    """Turn an error into a warning, since no run should fail for want of an artifact."""
    try:
        yield
    except Exception as error:
        log.warning("An artifact was not saved, and the run goes on: %r", error)


def artifact_key(workspace: Workspace, topic: str) -> str:
    """Return an artifact's key. The UI shows artifacts with the same key as one series."""
    return re.sub(r"[^a-z0-9]+", "-", f"{workspace.job.name} {topic}".lower()).strip("-")
