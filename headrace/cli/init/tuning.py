"""Gives a drafted job its scorers and its keys under `train`, by measuring its data and the machine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.cli.init import hyperparameters as rules
from headrace.cli.init.duration import estimate_seconds
from headrace.cli.init.hardware import Machine
from headrace.errors import JobError
from headrace.evaluation.examples import load_examples
from headrace.evaluation.rating import Rater
from headrace.loader import load
from headrace.manifest import Manifest, read_manifest
from headrace.plugin import Guess
from headrace.shards.groups import GroupReader
from headrace.store.paths import StorePath
from headrace.strings.escape import one_line_yaml
from headrace.training.planning import plan_memory
from headrace.workspace import Workspace

_SCORER_REASONS = {
    "exact_match": "The replies are a small set of labels.",
    "tool_calls": "The conversations offer tools.",
    "json": "The replies are JSON objects.",
    "number": "The replies end in a number.",
}
_SPARE_LABEL_TOKENS = 8
_MIN_SEQ_LEN = 256


class Trial(NamedTuple):
    """A drafted job, prepared on the first parts of its data."""

    workspace: Workspace
    manifest: StorePath
    is_complete: bool


@dataclass
class Tuner:
    """Edits the `keys` of a job. `prepare` tries them as they are, on the first parts of the data."""

    keys: dict[str, Any]
    prepare: Callable[[], Trial]
    remarks: list[str]
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each key has its value, by its dotted name."""

    def choose_scorers(self, scorers: list[str]) -> None:
        """Add the scorers, unless they could not score the held-out replies."""
        self.keys["scorers"] = scorers
        try:
            workspace, manifest, _ = self.prepare()
            examples = load_examples(workspace, manifest)
            Rater(workspace, examples)
            examples.kind.create_parser(workspace.base_model, examples.examples)
        except JobError as error:
            del self.keys["scorers"]
            self.prepare()  # raises, if the fault is not the scorers'
            self.remarks.append(f"`scorers: {one_line_yaml(scorers)}` suits the data, but fails: {error}")
            return
        self.reasons["scorers"] = " ".join(_SCORER_REASONS.get(name, "") for name in scorers).strip()

    def choose_training(self, guess: Guess, longest_sample: int | None) -> float | None:
        """Choose the keys under `train`, and return the seconds that a run on the tried parts would take."""
        workspace, manifest, is_complete = self.prepare()
        contents = read_manifest(manifest)[1]
        samples = sum(group.samples for group in contents.groups("train"))
        if not samples:
            return None
        data = rules.DataSize(samples, sum(source.trained_tokens for source in contents.sources), is_complete)
        self._set(rules.choose_epochs(data, guess))
        self._choose_step_size(contents, rules.choose_samples_per_step(data, guess), longest_sample)
        if self.keys.get("scorers") == ["exact_match"]:
            self._limit_replies(workspace, contents)
        machine = Machine.measure()
        self._set(
            rules.Choice(
                "precision", "auto", f"That is the fastest, and {machine.precision} on the {machine.name}."
            )
        )
        job = self.prepare().workspace.job
        plan = plan_memory(job, workspace.base_model, job.training, machine.device_type, machine.memory)
        if plan is None:
            self.remarks.append("The model's size is unknown, so `train.lr` and `train.lora` are not chosen.")
            return None
        for choice in rules.choose_method(plan, machine, guess):
            self._set(choice)
        workspace, manifest, _ = self.prepare()
        examples = load_examples(workspace, manifest) if workspace.job.all_scorers else None
        return estimate_seconds(workspace, manifest, examples, plan.workload.shape, machine)

    def _choose_step_size(self, contents: Manifest, wanted: int, longest_sample: int | None) -> None:
        """Choose the rows that hold `wanted` samples. If one row holds far more, shorten the rows first."""
        groups = contents.groups("train")
        samples = sum(group.samples for group in groups)
        if not contents.bucketed and (seq_len := contents.recipes[contents.kind].get("seq_len")):
            step_tokens = wanted * sum(group.tokens for group in groups) / samples
            # Where long samples are cut, leave room for later ones that are longer than today's.
            needed = max(step_tokens, 2 * (longest_sample or 0), _MIN_SEQ_LEN)
            if contents.capacity == seq_len and (shorter := 1 << (int(needed) - 1).bit_length()) < seq_len:
                self.keys["seq_len"] = shorter
                self.reasons["seq_len"] = (
                    f"A row of {seq_len:,} tokens would hold too many samples for a step."
                )
        workspace, manifest, is_complete = self.prepare()
        groups = read_manifest(manifest)[1].groups("train")
        samples = sum(group.samples for group in groups)
        rows = wanted if contents.bucketed else max(round(wanted * sum(g.rows for g in groups) / samples), 1)
        epochs = workspace.job.training.max_epochs or 1
        steps = load(manifest, rows_per_step=rows, epochs=epochs, plugins=workspace.job.folder).steps or 1
        count = f"{steps:,}" if is_complete else f"over {steps:,}"
        reason = f"That gives {count} steps of about {samples * epochs / steps:,.0f} samples."
        self._set(rules.Choice("rows_per_step", rows, reason))

    def _limit_replies(self, workspace: Workspace, contents: Manifest) -> None:
        groups = (*contents.groups("train"), *contents.groups("held_out"))
        longest = max(int(GroupReader(workspace.store, group).targets.max()) for group in groups)
        reason = f"The longest label has {longest} tokens, so evaluation need not wait for many more."
        self._set(rules.Choice("max_new_tokens", longest + _SPARE_LABEL_TOKENS, reason))

    def _set(self, choice: rules.Choice) -> None:
        self.reasons[f"train.{choice.key}"] = choice.reason
        if choice.value is not None:
            self.keys.setdefault("train", {})[choice.key] = choice.value
