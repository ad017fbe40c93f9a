"""A job that `headrace init` has drafted, which gains its other keys by being tried on its data."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from headrace.cli.init.detect import DetectedSource, find_common_scorers
from headrace.cli.init.duration import format_duration
from headrace.cli.init.tuning import Trial, Tuner
from headrace.errors import JobError
from headrace.flows.prepare import prepare_data
from headrace.job.build import build_job
from headrace.manifest import read_manifest
from headrace.parallel.pool import Pool
from headrace.plugin import Remedy
from headrace.runs.records import iter_records
from headrace.runs.verdict import MIN_TOPICS
from headrace.shards.topics import concat_keys
from headrace.steps.select import PreparedData
from headrace.store import Store
from headrace.store.paths import StorePath
from headrace.strings.escape import one_line_yaml
from headrace.workspace import Workspace

MAX_TRIAL_PARTS = 16
_UNLIMITED_SEQ_LEN = 1 << 18
_WANTED_TOPICS = 50
_HOLDOUTS = (0.05, 0.1, 0.2)
"""The fractions above the default that are tried in turn. More would cost too much of a small job's data."""


@dataclass
class JobDraft:
    """A job that is not yet written. Trying it on the data may add to its `keys` and `remarks`."""

    file: Path
    store: Store
    pool: Pool
    keys: dict[str, Any]
    remarks: list[str]
    store_root: StorePath
    """That of the job's own store, which `store` may stand in for."""
    reasons: dict[str, str] = field(default_factory=dict)
    seconds: float | None = None
    longest_sample: int | None = None
    """The most tokens in a sample that a shorter `seq_len` would truncate."""

    def create_workspace(self) -> Workspace:
        """Build the job from the keys as they are now, and return a workspace for it."""
        job = replace(build_job(self.keys, self.file, ()), store_root=self.store_root)
        return Workspace(job, self.store, self.pool)

    def try_on_data(self, sources: list[DetectedSource]) -> PreparedData:
        """Choose `seq_len`, the scorers, the gate and the training keys. Then prepare the first parts."""
        truncating = [number for number, source in enumerate(sources) if source.guess.cuts]
        if truncating:
            remedy = next((source.guess.remedy for source in sources if source.guess.remedy), None)
            with _suppress_warnings():  # the final trial gives the same warnings
                self._choose_seq_len_with_remedy(truncating, remedy)
        tuner = Tuner(self.keys, self._prepare, self.remarks, self.reasons)
        guesses = [source for source in sources if source.kind == self.keys["kind"]]
        # The most careful guess, so that one file of labels does not decide for a job that also has prose.
        guess = min((source.guess for source in sources), key=lambda guess: (guess.lr or 0, guess.epochs))
        with _suppress_warnings():
            if scorers := find_common_scorers(guesses):
                tuner.choose_scorers(scorers)
            self._choose_gate()
            self.seconds = tuner.choose_training(guess, self.longest_sample)
        prepared = prepare_data(self.create_workspace(), MAX_TRIAL_PARTS)
        if prepared.first_incomplete_source is not None:
            remark = f"Only the first {MAX_TRIAL_PARTS} parts of each source were tried."
            if self.seconds:
                remark += f" They alone would take roughly {format_duration(self.seconds)} to train on here."
            self.remarks.append(remark)
            self.seconds = None
        return prepared

    def write(self) -> None:
        """Write the job file, with a line for each key and for each source."""
        lines = [f"{key}: {one_line_yaml(value)}\n" for key, value in self.keys.items() if key != "sources"]
        lines += ["sources:\n", *(f"  - {one_line_yaml(entry)}\n" for entry in self.keys["sources"])]
        try:
            self.file.write_text("".join(lines), "utf-8")
        except OSError as error:
            raise JobError(f"Cannot write {self.file}: {error.strerror}.") from None

    def _prepare(self) -> Trial:
        workspace = self.create_workspace()
        prepared = prepare_data(workspace, MAX_TRIAL_PARTS)
        return Trial(workspace, prepared.manifest, prepared.first_incomplete_source is None)

    def _choose_gate(self) -> None:
        """Add a gate, and the smallest `holdout` that gives it enough independent records."""
        job = self.create_workspace().job
        # Any JSON is valid without a schema, so `json` alone would not tell a better model.
        metric = "json/fields" if job.main_metric == "json" else job.main_metric
        if metric is None:
            return
        topics = self._count_held_out_topics()
        if any(0 < job.held_out_fraction(source) < 1 for source in job.sources):
            for holdout in _HOLDOUTS:
                if topics >= _WANTED_TOPICS:
                    break
                self.keys["holdout"] = holdout
                topics = self._count_held_out_topics()
        if topics >= MIN_TOPICS:
            self.keys["gate"] = {"metric": metric, "significant": True}
            return
        if topics:
            self.keys["gate"] = {"metric": metric}
        self.remarks.append(
            f"Only {topics} independent records are held out, and a gate needs {MIN_TOPICS} to tell a gain "
            f"from chance. Once there is more data, set `gate: {{metric: {metric}, significant: true}}`."
        )

    def _count_held_out_topics(self) -> int:
        manifest = self._prepare().manifest
        return len(
            np.unique(concat_keys([records.keys for _, records in iter_records(manifest, "held_out")]))
        )

    def _choose_seq_len_with_remedy(self, source_numbers: list[int], remedy: Remedy | None) -> None:
        """Choose `seq_len`. If that fails, apply the kind's remedy, such as a chat template, and retry."""
        try:
            self._choose_seq_len(source_numbers)
        except JobError as error:
            # An error that the remedy's key would fix names that key.
            if not remedy or remedy.key in self.keys or remedy.key not in str(error):
                raise
            path = self.file.with_name(remedy.file)
            if not path.exists():
                path.write_text(remedy.content, "utf-8")
            self.keys[remedy.key] = remedy.file
            self.remarks.append(remedy.remark)
            self._choose_seq_len(source_numbers)

    def _choose_seq_len(self, source_numbers: list[int]) -> None:
        """Set `seq_len` to the smallest power of two that holds every sample of these sources.

        It is capped at the model's context, and is never below the kind's default. The lengths come from
        tokenizing the first parts without a limit.
        """
        workspace = self.create_workspace()
        default_seq_len = workspace.recipes[workspace.job.kind]["seq_len"]
        context = workspace.base_model.context_length
        recipes = {
            name: recipe | {"seq_len": _UNLIMITED_SEQ_LEN} for name, recipe in workspace.recipes.items()
        }
        workspace = Workspace(workspace.job, self.store, self.pool, recipes)
        manifest = read_manifest(prepare_data(workspace, MAX_TRIAL_PARTS).manifest)[1]
        kind = workspace.create_kind(manifest, manifest.kind)
        histograms = [kind.lengths(manifest.sources[number]) for number in source_numbers]
        longest = self.longest_sample = max(map(len, histograms)) - 1
        # Round down, because some encoders count two positions that no token can take.
        max_seq_len = context - context % 8 if context else _UNLIMITED_SEQ_LEN
        power_of_two = 1 << (longest - 1).bit_length()
        seq_len = max(min(power_of_two, max_seq_len), default_seq_len)
        self.keys["seq_len"] = seq_len
        if longest > seq_len:
            too_long = sum(int(histogram[seq_len + 1 :].sum()) for histogram in histograms)
            total = sum(int(histogram.sum()) for histogram in histograms)
            self.remarks.append(
                f"The model's context of {seq_len:,} tokens is too short for {too_long:,} of {total:,} "
                f"{kind.unit}, which are cut or dropped. The longest has {longest:,} tokens."
            )


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence all logging up to the level WARNING."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
