"""Times reading and encoding POP909 against MidiTok's REMI, and augmentation on one worker against two.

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
from headrace.plugins.music.midi_records import MidiFile, parse_midi_file
from headrace.plugins.music.records import merge_tracks, unpack_notes
from headrace.store import Store
from headrace.tasks.augment import augment
from headrace.tasks.download import download
from headrace.tasks.parse import parse
from headrace.workspace import Workspace

NUM_RUNS = 3
AUGMENT = [
    {"use": "transpose", "variants": 8},
    {"use": "stretch_time", "by": "notes"},
    {"use": "vary_velocity", "jitter": 4},
    "choose_descriptions",
    "crop_bars",
]


def time_call(work: Callable[[], object]) -> float:
    """Return the seconds that `work` takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def encode_file(path: Path) -> int:
    """Read a MIDI file and compute all nine channels. Return its number of notes."""
    record = parse_midi_file(MidiFile(path.stem, path.read_bytes(), [0], [], None), Notes())
    example = unpack_notes(record.example.notes)
    accompaniment = unpack_notes(merge_tracks(record.accompaniments).notes)
    encoding.compute_state_channels(encoding.encode(example, accompaniment, record.metres, record.tempo))
    return len(example) + len(accompaniment)


def measure_encoding_speedup(files: list[Path]) -> float:
    """Return how many times faster Headrace encodes `files` than the faster of two REMI configurations."""
    from miditok import REMI, TokenizerConfig

    baselines = [REMI(TokenizerConfig(use_programs=use_programs)) for use_programs in (False, True)]
    encoders = [encode_file, *(baseline.encode for baseline in baselines)]
    times = [
        [time_call(lambda encode=encode: list(map(encode, files))) for encode in encoders]
        for _ in range(NUM_RUNS)
    ]
    seconds, *baseline_seconds = map(statistics.median, zip(*times, strict=True))
    remi_seconds = min(baseline_seconds)
    notes = sum(map(encode_file, files))
    speedup = remi_seconds / seconds
    print(
        f"{notes:,} notes. A second: {notes / seconds:,.0f}, REMI {notes / remi_seconds:,.0f}. {speedup:.1f}x"
    )
    return speedup


def measure_augmentation_speedup(data: Path) -> float:
    """Return how many times faster the `augment` task runs on two workers than on one."""
    times: dict[int, list[float]] = {1: [], 2: []}
    pools = {workers: Pool(workers) for workers in times}
    with tempfile.TemporaryDirectory() as folder:
        job = {"kind": "music", "model": "google-t5/t5-small", "sources": [str(data)], "augment": AUGMENT}
        Path(folder, "job.yaml").write_text(json.dumps(job))
        for run, workers in np.ndindex(NUM_RUNS + 1, 2):
            store = Store.create(f"{folder}/{run}-{workers}")
            workspace = Workspace(load_job(f"{folder}/job.yaml"), store, pools[workers + 1])
            records = parse(workspace, download(workspace, 0))
            times[workers + 1].append(time_call(lambda w=workspace, r=records: augment(w, r)))
    pools[2].close()
    one, two = (statistics.median(runs[1:]) for runs in times.values())  # the first run is a warm-up
    print(f"Augmentation: {one:.2f} s on one worker, {two:.2f} s on two. {one / two:.2f}x")
    return one / two


if __name__ == "__main__":
    midi = Path(sys.argv[1]).absolute() / "midi"
    augmentation_speedup = measure_augmentation_speedup(midi)
    encoding_speedup = measure_encoding_speedup(sorted(midi.glob("pop909/*/*.mid")))
    sys.exit(0 if augmentation_speedup >= 1.6 and encoding_speedup >= 3 else "A target was missed.")
