"""Reading and encoding POP909 beside MidiTok's REMI, and augmentation on one worker and on two.

python -m benchmarks.midi DATA
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from headrace.job.file import load_job
from headrace.parallel.pool import Pool
from headrace.plugin import Notes
from headrace.plugins.music import encoding
from headrace.plugins.music.files import MidiFile, example_of
from headrace.plugins.music.records import merged, notes_of
from headrace.store import Store
from headrace.tasks.augment import augment
from headrace.tasks.download import download
from headrace.tasks.parse import parse
from headrace.workspace import Workspace

RUNS = 3
AUGMENT = [
    {"use": "transpose", "variants": 8},
    {"use": "stretch_time", "by": "notes"},
    {"use": "vary_velocity", "jitter": 4},
    "choose_descriptions",
    "crop_bars",
]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ours(path: Path) -> int:
    """From the file to all nine channels. Returns the notes."""
    record = example_of(MidiFile(path.stem, path.read_bytes(), [0], [], None), Notes())
    example, others = notes_of(record.example.notes), notes_of(merged(record.accompaniments).notes)
    encoding.channels(encoding.encode(example, others, record.metres, record.tempo))
    return len(example) + len(others)


def encoding_ratio(files: list[Path]) -> float:
    from miditok import REMI, TokenizerConfig

    peers = [REMI(TokenizerConfig(use_programs=joined)) for joined in (False, True)]
    sides = [ours, *(peer.encode for peer in peers)]
    times = [[seconds(lambda side=side: list(map(side, files))) for side in sides] for _ in range(RUNS)]
    own, *others = map(statistics.median, zip(*times, strict=True))
    notes, best = sum(map(ours, files)), min(others)
    print(f"{notes:,} notes. A second: {notes / own:,.0f}, REMI {notes / best:,.0f}. {best / own:.1f}x")
    return best / own


def augmentation_ratio(data: Path) -> float:
    times: dict[int, list[float]] = {1: [], 2: []}
    pools = {workers: Pool(workers) for workers in times}
    with tempfile.TemporaryDirectory() as folder:
        job = {"kind": "music", "model": "google-t5/t5-small", "sources": [str(data)], "augment": AUGMENT}
        Path(folder, "job.yaml").write_text(json.dumps(job))
        for run, workers in np.ndindex(RUNS + 1, 2):
            store = Store.create(f"{folder}/{run}-{workers}")
            workspace = Workspace(load_job(f"{folder}/job.yaml"), store, pools[workers + 1])
            records = parse(workspace, download(workspace, 0))
            times[workers + 1].append(seconds(lambda w=workspace, r=records: augment(w, r)))
    pools[2].close()
    one, two = (statistics.median(each[1:]) for each in times.values())  # the first run is the start-up
    print(f"Augmentation: {one:.2f} s on one worker, {two:.2f} s on two. {one / two:.2f}x")
    return one / two


if __name__ == "__main__":
    midi = Path(sys.argv[1]).absolute() / "midi"
    ratios = augmentation_ratio(midi), encoding_ratio(sorted(midi.glob("pop909/*/*.mid")))
    sys.exit(0 if ratios[0] >= 1.6 and ratios[1] >= 3 else "A target was missed.")
