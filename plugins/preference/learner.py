"""The learner that trains a language model on preferences."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from headrace import progress
from headrace.causal.micro_batch import MicroBatch
from headrace.models import Model
from headrace.plugin.learner import Scoring, Setup, Term
from headrace.plugins.language.learner import LanguageLearner, ObjectiveOutput
from headrace.plugins.language.logprobs import Predictions
from headrace.plugins.language.reference import Reference
from headrace.plugins.language.rows import SEQUENCE_COLUMN, TokenSequence, join_sequences, list_sequences
from headrace.plugins.preference.collate import PreferenceBatch
from headrace.plugins.preference.losses import PreferenceLoss, Replies
from headrace.plugins.preference.metrics import HeldOutTally, to_accuracies
from headrace.scores import Metrics

_REPLY_COLUMN = "is_reply"
_EVALUATION_TOKENS = 1 << 19
"""How many held-out tokens are scored together, so that the pairs of a prompt share it and their replies."""


class _Totals:
    """The summed logprobs of some samples' sequences, which fill as passes give them."""

    def __init__(
        self, sequences: list[TokenSequence], sample_ids: list[int], is_chosen: list[bool], reference: Tensor
    ) -> None:
        self.sequences = sequences
        self.sample_ids = sample_ids
        self.is_chosen = is_chosen
        self.values = torch.zeros(len(sequences), 2, dtype=torch.float64)
        """For each sequence, the sum over its prompt's targets and that over its replies'."""
        self._slots = 2 * torch.tensor(sample_ids).long() + ~torch.tensor(is_chosen).bool()
        self._reference = self.sum_by_reply(reference)
        self._lengths = self.sum_by_reply(torch.tensor([int(each.is_target.sum()) for each in sequences]))

    def to_replies(self, values: Tensor) -> Replies:
        prompts, replies = map(self.sum_by_reply, values.T)
        return Replies(replies, self._reference, self._lengths, prompts)

    def sum_by_reply(self, values: Tensor) -> Tensor:
        sums = torch.zeros(2 * len(set(self.sample_ids)), dtype=torch.float64)
        return sums.index_add(0, self._slots, values.double()).view(-1, 2)


class PreferenceLearner(LanguageLearner[PreferenceBatch]):
    """Trains with one of the losses of losses.py, which couple the sequences of a pair.

    Prefix trees keep a pair in one pass wherever it fits, since a cut would compute its prompt twice. Of a
    pair that is cut, the later sequences are first scored without a graph. So every pass knows its gradient.
    """

    scores_with_trees = True

    def __init__(self, loss: PreferenceLoss, setup: Setup) -> None:
        super().__init__(setup, has_dropout=False)
        self._loss = loss

    def prepare_run(self, batches: Iterable[PreferenceBatch]) -> None:
        if self._loss.needs_reference:
            self._reference.prepare_run(each for batch in batches for each in self._list_referred(batch))

    def terms(self, batch: PreferenceBatch) -> Iterator[Term]:
        setup, sequences, counts = self._setup, list_sequences(batch), batch["counts"]
        reference = (
            self._find_totals(self._reference, sequences)
            if self._loss.needs_reference
            else torch.zeros(len(sequences))
        )
        totals = _Totals(sequences, batch["sample_ids"], batch["is_chosen"], reference)
        baseline = self._estimate_baseline(batch) if self._loss.needs_baseline else 0.0
        micro_batches = []
        if sequences:
            samples = join_sequences(self._add_prompt_targets(totals), setup.device)
            is_reply = torch.cat([each.is_target for each in sequences]).to(setup.device)
            samples = replace(samples, columns={**samples.columns, _REPLY_COLUMN: is_reply})
            micro_batches = self._runner.cutter.cut_samples(samples, setup.passes)
        self._score(totals, _find_cut_off(micro_batches, totals.sample_ids), is_collective=True)

        def differentiate(micro_batch: MicroBatch, predictions: Predictions) -> ObjectiveOutput:
            owners, is_reply = (
                micro_batch.columns[name][micro_batch.target_indices].cpu().long()
                for name in (SEQUENCE_COLUMN, _REPLY_COLUMN)
            )
            totals.values[owners] = 0
            totals.values.index_put_((owners, is_reply), predictions.compute_logprobs().cpu().double(), True)
            # The samples that no pass has reached have zeros, which changes no other's gradient.
            values = totals.values.clone().requires_grad_()
            (grads,) = torch.autograd.grad(self._loss(totals.to_replies(values), counts, baseline), values)
            return ObjectiveOutput(-grads[owners, is_reply].to(setup.device, torch.float32), {})

        prompt_targets = (counts["chosen_tokens"] - counts["chosen_targets"]) * self._loss.trains_prompts
        yield from self._run_passes(micro_batches, differentiate, batch["denominator"] + prompt_targets)
        replies = totals.to_replies(totals.values)
        margins = self._loss.compute_margins(replies)
        metrics: dict[str, float | Tensor] = {
            "loss": self._loss(replies, counts, baseline),
            "preference_accuracy": to_accuracies(margins).sum() / counts["samples"],
            "margin": margins.sum() / counts["samples"],
        }
        if self._loss.needs_baseline and setup.ranks.is_main:
            metrics["kl"] = baseline
        yield Term(None, metrics)

    def evaluate(self, scoring: Scoring) -> Metrics:
        """Score the held-out samples. All of a job's models have the same reference here, so they compare."""
        setup, loader = self._setup, scoring.held_out
        tally = HeldOutTally(self._loss, [source.name for source in setup.manifest.sources])
        sequences: list[TokenSequence] = []
        sample_ids: list[int] = []
        is_chosen: list[bool] = []
        records: list[tuple[int, str]] = []
        with progress.open_bar("evaluate", loader.steps, "step") as bar:
            tokens = 0
            for step, (loaded_batch, rows) in enumerate(zip(loader, loader.rows(), strict=True), 1):
                batch = cast(PreferenceBatch, loaded_batch)
                sequences += list_sequences(batch)
                sample_ids += [len(records) + each for each in batch["sample_ids"]]
                is_chosen += batch["is_chosen"]
                records += [
                    (row.source, shard.value("record_id", n).hex())
                    for row in rows
                    for shard, n in row.samples
                ]
                tokens += sum(map(sum, batch["lengths"]))
                if tokens >= _EVALUATION_TOKENS or step == loader.steps:
                    tally.add(records, *self._score_held_out(sequences, sample_ids, is_chosen))
                    sequences, sample_ids, is_chosen, records, tokens = [], [], [], [], 0
                bar.update()
        return tally.summarize(scoring.units)

    @cached_property
    def _reference(self) -> Reference:
        return self._create_reference(self._setup.model)

    @cached_property
    def _held_out_reference(self) -> Reference:
        return self._create_reference(self._setup.base_model)

    def _create_reference(self, default: Model) -> Reference:
        model = self._setup.find_named_reference() or default
        return Reference(model, self._setup, self._runner, self.module, per_token=False)

    def _find_totals(self, reference: Reference, sequences: Sequence[TokenSequence]) -> Tensor:
        return torch.cat([torch.empty(0), *reference.find_logprobs(sequences)])

    def _list_referred(self, batch: PreferenceBatch) -> list[TokenSequence]:
        """Return all sequences that a step needs the reference's logprobs of."""
        return list_sequences(batch) + (self._list_mismatched(batch) if self._loss.needs_baseline else [])

    def _list_mismatched(self, batch: PreferenceBatch) -> list[TokenSequence]:
        """Return the prompt of each reply, followed by an unrelated reply as far as `seq_len` allows."""
        mismatched = {}
        columns = list_sequences(batch), batch["sample_ids"], batch["is_chosen"], batch["unrelated_replies"]
        for sequence, sample_id, is_chosen, unrelated in zip(*columns, strict=True):
            start = int(sequence.is_target.int().argmax())
            ids = torch.cat([sequence.ids[:start], torch.tensor(unrelated).long()])[: self._recipe["seq_len"]]
            if (sample_id, is_chosen) not in mismatched:
                mismatched[sample_id, is_chosen] = TokenSequence(
                    ids, torch.arange(len(ids)) >= start, sequence.images
                )
        return list(mismatched.values())

    def _estimate_baseline(self, batch: PreferenceBatch) -> float:
        """Return KTO's estimate of the KL divergence, over the whole step. This is a collective."""
        mismatched = self._list_mismatched(batch)
        policy = sum(
            float(each.double().sum())
            for _, each in self._runner.iter_logprobs(mismatched, is_collective=True)
        )
        local = policy - float(self._find_totals(self._reference, mismatched).double().sum())
        return max(self._setup.ranks.sum_values({"kl": local})["kl"] / batch["counts"]["replies"], 0.0)

    def _add_prompt_targets(self, totals: _Totals) -> list[TokenSequence]:
        """Return the sequences with all the targets that the loss has."""
        if not self._loss.trains_prompts:
            return totals.sequences
        image_token_id = self._processor.token_id if self._processor else -1
        return [
            each._replace(
                is_target=(torch.arange(len(each.ids)) > 0) & (each.ids != image_token_id) | each.is_target
            )
            if is_chosen
            else each
            for each, is_chosen in zip(totals.sequences, totals.is_chosen, strict=True)
        ]

    def _score(self, totals: _Totals, indices: Iterable[int], *, is_collective: bool = False) -> None:
        """Fill in the totals of some sequences without a graph. Equal ones are scored once."""
        sequences = self._add_prompt_targets(totals)
        copies: dict[str, list[int]] = {}
        for index in indices:
            copies.setdefault(sequences[index].digest(), []).append(index)
        groups = list(copies.values())
        distinct = [sequences[group[0]] for group in groups]
        for number, logprobs in self._runner.iter_logprobs(distinct, is_collective=is_collective):
            for index in groups[number]:
                is_reply = totals.sequences[index].is_target[sequences[index].is_target]
                totals.values[index].index_add_(0, is_reply.long(), logprobs.double())

    def _score_held_out(
        self, sequences: list[TokenSequence], sample_ids: list[int], is_chosen: list[bool]
    ) -> tuple[Replies, Tensor]:
        """Return the replies, and the number of tokens that each sample's chosen conversation predicts."""
        reference = self._held_out_reference if self._loss.needs_reference else None
        values = self._find_totals(reference, sequences) if reference else torch.zeros(len(sequences))
        totals = _Totals(sequences, sample_ids, is_chosen, values)
        if reference and reference.is_policy:  # so that rounding breaks no tie
            totals.values[:, 1] = values
        else:
            self._score(totals, range(len(sequences)))
        sizes = totals.sum_by_reply(torch.tensor([len(each.ids) - 1 for each in sequences]))
        return totals.to_replies(totals.values), sizes[:, 0]


def _find_cut_off(micro_batches: list[MicroBatch], sample_ids: list[int]) -> list[int]:
    """Return the sequences whose sample begins in an earlier pass."""
    first_passes: dict[int, int] = {}
    return [
        index
        for number, micro_batch in enumerate(micro_batches)
        for index in micro_batch.columns[SEQUENCE_COLUMN].unique().tolist()
        if first_passes.setdefault(sample_ids[index], number) != number
    ]
