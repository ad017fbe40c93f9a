"""Jobs that learn enough in a few steps for the gate to see it."""

from tests.support import chat, sums

TRAIN = {"steps": 4, "rows_per_step": 2, "lr": 0.01, "checkpoint_every": 2, "device": "cpu"}
CONTINUING = TRAIN | {"start_from": "current"}


def current(job):
    return str((job.store / "jobs/job/current").resolve())


def poems(count, start=0):
    """Chats whose replies have few letters in common with those of `sums`."""
    return [
        chat(f"Poem {n}?", "wavy glow, hazy flow" + ", oh" * (n % 3)) for n in range(start, start + count)
    ]


def two_tests(job, **keys):
    """A job that trains on sums and poems, and is scored on many other sums and on a few other poems."""
    job.write("sums.jsonl", sums(150, 1000))
    job.write("poems.jsonl", poems(12, 1000))
    tests = [{"path": f"{name}.jsonl", "name": name, "role": "eval"} for name in ("sums", "poems")]
    keys = {"sources": ["data.jsonl", *tests], "seq_len": 96, "train": CONTINUING | {"steps": 12}} | keys
    return job.job(sums(8) + poems(60), **keys)
