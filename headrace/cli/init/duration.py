"""Estimates how long a run takes, by counting its operations and timing a matrix product."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from headrace.causal.micro_batch import make_micro_batch
from headrace.causal.prefix_tree import PrefixTree
from headrace.cli.init.hardware import Machine
from headrace.evaluation.examples import ExampleSet
from headrace.loader import load
from headrace.manifest import read_manifest
from headrace.models.shape import ModelShape
from headrace.plugins.language.kind import LanguageKind
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

_EFFICIENCY = 0.55
"""The share of a matrix product's speed that a whole run reaches, as measured on a CPU."""
_OVERHEAD_SECONDS = 30
_SAMPLED_STEPS = 4


def estimate_seconds(
    workspace: Workspace,
    manifest: StorePath,
    examples: ExampleSet | None,
    shape: ModelShape,
    machine: Machine,
) -> float:
    """Return the time to train, and to evaluate before and after.

    A forward pass takes 2 operations for each parameter and token, and a backward pass 4, or 2 with LoRA.
    Attention, which matters at thousands of tokens, is not counted.
    """
    training, contents = workspace.job.training, read_manifest(manifest)[1]
    body, head, computed_share = shape.weights - shape.outer_weights, 0, 1.0
    if isinstance(workspace.create_kind(contents, contents.kind), LanguageKind):
        head, computed_share = shape.vocabulary * shape.hidden, _measure_computed_share(workspace, manifest)
    epoch = sum(body * computed_share * s.tokens + head * s.trained_tokens for s in contents.sources)
    evaluation = sum(body * computed_share * g.tokens + head * g.targets for g in contents.groups("held_out"))
    if examples:
        evaluation += body * _count_distinct_tokens([prompt.ids for prompt in examples.prompts])
        # The trained model's replies are as long as the references, and the base model's may reach the limit.
        lengths = [example.reference_tokens for example in examples.examples]
        evaluation += (body + head) * (sum(lengths) + sum(p.max_new_tokens for p in examples.prompts)) / 2
    operations = (4 if training.lora else 6) * epoch * (training.max_epochs or 1) + 2 * 2 * evaluation
    return _OVERHEAD_SECONDS + operations / (_EFFICIENCY * machine.flops)


def format_duration(seconds: float) -> str:
    """Return a duration in the largest unit of which it has two, such as "5 hours"."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return "a minute"


def _measure_computed_share(workspace: Workspace, manifest: StorePath) -> float:
    """Return the share of a step's tokens that is left if shared prefixes are computed once."""
    rows, computed, total = workspace.job.training.rows_per_step, 0, 0
    loader = load(manifest, rows_per_step=rows, epochs=1, prefetch=0, plugins=workspace.job.folder)
    for batch in islice(loader, _SAMPLED_STEPS):
        if samples := make_micro_batch(batch, range(len(batch["lengths"])), torch.device("cpu")):
            computed += _count_distinct_tokens(
                [ids.tolist() for ids in samples.input_ids.split(samples.lengths)]
            )
            total += len(samples.input_ids)
    return computed / total if total else 1.0


def _count_distinct_tokens(sequences: Sequence[Sequence[int]]) -> int:
    return len(
        PrefixTree.build([np.array(ids, np.int64) for ids in sorted(map(tuple, sequences))]).first_indices
    )
