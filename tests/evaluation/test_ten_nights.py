"""Whatever happens to the data and the job, no model is judged on a record that it has trained on.

The oracle reads the tokens of the batches that training and scoring were given, not Headrace's own keys.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from headrace.evaluation import gate, judging, paired
from headrace.evaluation.held_out import HeldOut
from headrace.plugins.language.learner import LanguageLearner
from tests import tiny
from tests.support import Project, chat

SETTINGS = {
    "holdout": [0.15, 0.3, 0.5],
    "holdout_by": ["topic", "record"],
    "dedup": ["exact", "none"],
    "seed": [0, 1],
    "steps": [2, 12],
    "start_from": ["current", "base"],
    "gate": [None, {"margin": -0.5}, {"significant": True}, False],
    "system": ["", "Be brief.", "Be very brief."],
    "tests": [0, 8],
}
SOME = st.lists(st.integers(0, 999), min_size=1, max_size=15)
CHANGES = st.one_of(
    st.tuples(st.sampled_from(["append", "delete", "answer", "restore", "reorder"]), SOME),
    st.tuples(st.sampled_from(list(SETTINGS)), SOME),
    st.tuples(st.sampled_from(["gc", "promote"]), st.just([0])),
)


class Watcher:
    def __init__(self, patch):
        self.trained, self.records, self.comparisons, self.keys = set(), {}, [], None
        tokenizer, watcher = tiny.small_tokenizer(), self
        terms, losses = LanguageLearner.terms, LanguageLearner._sample_losses

        def read(ids):
            return re.findall(r"R\d+v\d+", tokenizer.decode(ids))

        def watch_training(learner, batch):
            self.trained.update(read(batch["input_ids"].flatten()))
            return terms(learner, batch)

        def watch_scoring(learner, batch, number, row):
            scored = list(losses(learner, batch, number, row))
            for (record_id, *_), name in zip(scored, read(batch["input_ids"][number]), strict=True):
                self.records[int.from_bytes(bytes.fromhex(record_id)[:8], "little")] = name
            return scored

        class WatchedHeldOut(HeldOut):
            def __init__(self, *arguments, **keys):
                super().__init__(*arguments, **keys)
                watcher.keys = self.keys

        def watch_selection(units, metric, source, *models, select=paired.select_units):
            is_used = select(units, metric, source, *models)
            names = {self.records[key] for key in self.keys[np.flatnonzero(is_used)].tolist()}
            self.comparisons.append(([model.run for model in models if model.run], names))
            return is_used

        patch.setattr(LanguageLearner, "terms", watch_training)
        patch.setattr(LanguageLearner, "_sample_losses", watch_scoring)
        patch.setattr(judging, "HeldOut", WatchedHeldOut)
        for module in (gate, judging, paired):
            patch.setattr(module, "select_units", watch_selection)


def write_job(job, records, keys):
    def to_chats(some):
        system = [{"role": "system", "content": keys["system"]}] * bool(keys["system"])
        return [{"messages": system + chat(f"Q{n}?", f"R{n}v{version}.")["messages"]} for n, version in some]

    job.write("d/a.jsonl", to_chats(records[:20]))
    job.write("d/b.jsonl", to_chats(records[20:]))
    job.write("test.jsonl", to_chats(records[: keys["tests"]]))
    sources = ["d", *[{"path": "test.jsonl", "role": "eval"}] * bool(keys["tests"])]
    train = {key: keys[key] for key in ("steps", "start_from")} | {"rows_per_step": 4, "device": "cpu"}
    top = {key: keys[key] for key in ("holdout", "holdout_by", "dedup", "seed", "gate")}
    job.job(sources=sources, seq_len=128, train=train | {"lr": 0.003}, **top)


def change_records(records, first, action, picks):
    chosen = {pick % len(records) for pick in picks}
    return {
        "append": records + [(100 + pick, 0) for pick in picks],
        "delete": [each for n, each in enumerate(records) if n not in chosen or len(records) < 45],
        "answer": [(number, version + (n in chosen)) for n, (number, version) in enumerate(records)],
        "restore": first,
        "reorder": sorted(records, key=lambda record: hash((record, picks[0]))),
    }[action]


@settings(max_examples=6, phases=[Phase.generate])
@given(st.lists(st.lists(CHANGES, min_size=2, max_size=4), min_size=10, max_size=10))
def test_no_comparison_includes_a_record_that_either_model_trained_on(small, tmp_path, nights):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    job, seen = Project(folder, folder / "store", small), {}
    records = first = [(n, 0) for n in range(60)]
    keys = {key: values[0] for key, values in SETTINGS.items()}
    with pytest.MonkeyPatch.context() as patch:
        watcher = Watcher(patch)
        for changes in nights:
            write_job(job, records, keys)
            watcher.trained = set()
            run = Path(job.report("run")["model"]).parent
            if watcher.trained:
                start = json.loads((run / "run.json").read_text())["started_from"]
                seen[run.name] = watcher.trained | seen.get(start, set())
            for runs, compared in watcher.comparisons:
                assert [compared & seen[each] for each in runs] == [set()] * len(runs)
            assert seen[run.name]

            for action, picks in changes:
                if action in SETTINGS:
                    others = [value for value in SETTINGS[action] if value != keys[action]]
                    keys[action] = others[picks[0] % len(others)]
                elif action in ("gc", "promote"):
                    assert job.cli(action, *["--keep", 1] * (action == "gc")).code in (0, 2)
                else:
                    records = change_records(records, first, action, picks)
    assert any(compared for _, compared in watcher.comparisons)
