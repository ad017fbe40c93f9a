"""What a flow run shows in the UI beside its logs. Users' text stands only in code blocks."""

import base64
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from prefect import artifacts

from headrace.cards import fenced
from headrace.flows.reports import Report
from headrace.manifest import read_manifest
from headrace.places import place
from headrace.samples import samples_in
from headrace.training.logged import logged
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_SAMPLES, _CHARACTERS, _POINTS = 2, 600, 300


def show_preparation(workspace: Workspace, report: Report) -> None:
    with _optional():
        lines = ["| Source | Read | Kept | Held out | Dropped | Tokens | Trained |", "|---" * 7 + "|"]
        notes = ""
        for name, each in report["sources"].items():
            records = each["records"]
            counts = *(records[key] for key in ("read", "kept", "held_out")), sum(records["dropped"].values())
            cells = (f"{n:,}" for n in (*counts, each["tokens"], each["trained_tokens"]))
            lines.append(f"| `{re.sub('[`|]', ' ', name)}` | {' | '.join(cells)} |")
            found = {f"dropped: {reason}": n for reason, n in records["dropped"].items()} | each["notes"]
            notes += "".join(
                [f"{name}\n" * bool(found), *(f"{n:>9,}  {what}\n" for what, n in found.items())]
            )
        parts = "Parts: {built:,} built, {reused:,} reused.".format(**report["parts"])
        text = "\n".join([*lines, "", parts, "", fenced(notes) if notes else ""])
        artifacts.create_markdown_artifact(text, _key(workspace, "records"), "The account of records")

        manifest, text = read_manifest(report["manifest"])[1], "Trained tokens are ⟦in brackets⟧.\n\n"
        for source in manifest.sources[:20]:
            for sample in islice(samples_in(workspace, manifest, [source]), _SAMPLES):
                runs = (f"⟦{_short(run)}⟧" if on else _short(run) for run, on in sample.view.segments[:40])
                text += fenced(f"{sample.record}\n\n{''.join(runs)}") + "\n"
        artifacts.create_markdown_artifact(
            text, _key(workspace, "samples"), "Samples, as the model sees them"
        )


def show_training(workspace: Workspace, report: Report) -> None:
    with _optional():
        lines = logged(place(report["model"]).parent)
        curve = _curve([(line["step"], line["loss"]) for line in lines if "loss" in line])
        address = f"data:image/svg+xml;base64,{base64.b64encode(curve.encode()).decode()}"
        artifacts.create_image_artifact(address, _key(workspace, "loss"), "The training loss")

        before, after = report["metrics"]["before"], report["metrics"]["after"]
        rows = [
            f"| {name} | {before.get(name) or 0:.4f} | {x:.4f} |"
            for name, x in after.items()
            if isinstance(x, float)
        ]
        table = ["| Held out | Before | After |", "|---|---|---|", *rows] if rows else []
        text = "\n".join(
            [f"## {'Promoted' if report['promoted'] else 'Not promoted'}", "", report["verdict"], "", *table]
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


def _short(text: str) -> str:
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _curve(points: Sequence[tuple[int, float]]) -> str:
    """An SVG. A long run is shown by the means of its stretches."""
    size = -(-len(points) // _POINTS)
    stretches = [points[start : start + size] for start in range(0, len(points), size)]
    means = [(each[-1][0], sum(loss for _, loss in each) / len(each)) for each in stretches]
    low, high, last = min(y for _, y in means), max(y for _, y in means), means[-1][0]
    places = [(70 + 550 * x / last, 270 - 250 * (y - low) / (high - low or 1)) for x, y in means]
    labels = [(62, 24, f"{high:.4g}"), (62, 274, f"{low:.4g}"), (74, 292, "0"), (624, 292, f"step {last:,}")]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="300" '
        'font-family="sans-serif" font-size="13">'
        '<rect width="640" height="300" fill="white"/><path d="M70 20V270H620" fill="none" stroke="#999"/>'
        '<polyline fill="none" stroke="#1f6feb" stroke-width="2" stroke-linecap="round" '
        f'points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in [places[0], *places])}"/>'
        + "".join(f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>' for x, y, text in labels)
        + "</svg>"
    )
