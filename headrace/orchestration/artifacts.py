"""What a flow run shows in the UI beside its logs. Users' text stands only in code blocks."""

import base64
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from prefect import artifacts

from headrace.manifest import read_manifest
from headrace.reports.page import run_curves, shorten
from headrace.reports.results import PrepareResult, TrainResult
from headrace.reports.samples import iter_samples
from headrace.store.paths import to_store_path
from headrace.strings.escape import code_block, inline_code
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_SAMPLES = 2


def publish_preparation(workspace: Workspace, result: PrepareResult) -> None:
    with _optional():
        lines = ["| Source | Read | Kept | Held out | Dropped | Tokens | Trained |", "|---" * 7 + "|"]
        notes = ""
        for name, each in result["sources"].items():
            records = each["records"]
            counts = records["read"], records["kept"], records["held_out"], sum(records["dropped"].values())
            cells = (f"{n:,}" for n in (*counts, each["tokens"], each["trained_tokens"]))
            lines.append(f"| {inline_code(name)} | {' | '.join(cells)} |")
            found = {f"dropped: {reason}": n for reason, n in records["dropped"].items()} | each["notes"]
            notes += "".join(
                [f"{name}\n" * bool(found), *(f"{n:>9,}  {what}\n" for what, n in found.items())]
            )
        parts = "Parts: {built:,} built, {reused:,} reused.".format(**result["parts"])
        text = "\n".join([*lines, "", parts, "", code_block(notes) if notes else ""])
        artifacts.create_markdown_artifact(text, _key(workspace, "records"), "The account of records")

        manifest, text = read_manifest(result["manifest"])[1], "Trained tokens are ⟦in brackets⟧.\n\n"
        for source in manifest.sources[:20]:
            for sample in islice(iter_samples(workspace, manifest, [source]), _SAMPLES):
                runs = (f"⟦{shorten(run)}⟧" if on else shorten(run) for run, on in sample.view.segments[:40])
                text += code_block(f"{sample.record}\n\n{''.join(runs)}") + "\n"
        artifacts.create_markdown_artifact(
            text, _key(workspace, "samples"), "Samples, as the model sees them"
        )


def publish_training(workspace: Workspace, result: TrainResult) -> None:
    with _optional():
        curve = run_curves(to_store_path(result["model"]).parent, result["metrics"])["loss"]
        address = f"data:image/svg+xml;base64,{base64.b64encode(curve.encode()).decode()}"
        artifacts.create_image_artifact(address, _key(workspace, "loss"), "The training loss")

        before, after = result["metrics"]["before"], result["metrics"]["after"]
        rows = [
            f"| {name} | {before.get(name) or 0:.4f} | {x:.4f} |"
            for name, x in after.items()
            if isinstance(x, float)
        ]
        table = ["| Held out | Before | After |", "|---|---|---|", *rows] if rows else []
        text = "\n".join(
            [f"## {'Promoted' if result['promoted'] else 'Not promoted'}", "", result["verdict"], "", *table]
        )
        artifacts.create_markdown_artifact(text, _key(workspace, "gate"), "The gate's verdict")


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("An artifact was not saved, and the run goes on: %r", error)


def _key(workspace: Workspace, what: str) -> str:
    """Artifacts with one key form a series in the UI."""
    return re.sub(r"[^a-z0-9]+", "-", f"{workspace.job.name} {what}".lower()).strip("-")
