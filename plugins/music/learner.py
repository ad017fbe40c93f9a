"""The learner of the `next_event` objective, which trains and evaluates a `MusicModel`."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoModelForTextEncoding, AutoTokenizer

from headrace import progress
from headrace.causal.micro_batch import MicroBatch, make_micro_batch
from headrace.errors import JobError
from headrace.models.loading import load_model
from headrace.models.precision import DTYPES, autocast
from headrace.parallel.fsdp import FsdpLayout
from headrace.plans.seeds import permutation
from headrace.plugin.learner import Learner, Scoring, Setup, Term
from headrace.plugins.language.learner import loss_metrics
from headrace.plugins.language.model import check_tokenizer
from headrace.plugins.music.collate import MusicBatch
from headrace.plugins.music.model import MusicConfig, MusicModel
from headrace.plugins.music.settings import MODEL_TYPE, DecoderSettings, NextEventSettings
from headrace.plugins.music.vocabulary import CHANNEL_SIZES
from headrace.store.paths import StorePath, write_file

log = logging.getLogger(__name__)

FORMAT = 1
"""The version of the lines in `examples.jsonl`."""

_MAX_CACHED_DESCRIPTIONS = 8192


class LossMetrics(TypedDict):
    """The losses over a set of held-out examples. Each is None if the set has no trained token."""

    loss: float | None
    """The mean cross-entropy of a trained token, in nats."""
    perplexity: float | None
    """The exponential of `loss`."""
    loss_shuffled: float | None
    """`loss` with each description swapped for another. If it is no higher, descriptions are unused."""


class MusicMetrics(LossMetrics):
    """The result of `MusicLearner.evaluate`: the losses over all held-out examples, and for each source."""

    sources: dict[str, LossMetrics]
    """By name, the losses of each source that has held-out examples."""


@dataclass
class _LossSums:
    """The sums over the trained tokens of one example, which may span several samples."""

    loss: float = 0.0
    loss_shuffled: float = 0.0
    tokens: float = 0.0


_SumsByExample = Mapping[tuple[str, str], _LossSums]
"""The key is the source's name and the example's id."""


class MusicLearner(Learner[MusicBatch]):
    """Trains the decoder of a `MusicModel` with next-token cross-entropy. The text encoder stays frozen."""

    module: MusicModel

    def __init__(self, settings: NextEventSettings, setup: Setup) -> None:
        self._setup = setup
        recipe = setup.manifest.recipes[setup.manifest.kind]
        check_tokenizer(setup, recipe["vocabulary"])
        self.module = _build_music_model(settings.decoder, setup).to(setup.device)
        self.module.config.update({name: recipe[name] for name in ("seq_len", "description_len")})
        self.module.text_encoder.requires_grad_(False)
        # Each description is encoded alone, so its hidden states depend on neither its batch nor the cache.
        self._encode_description = lru_cache(_MAX_CACHED_DESCRIPTIONS)(self.module.describe)
        self._dtype = setup.load_options.dtype

    def terms(self, batch: MusicBatch) -> Iterator[Term]:
        """Yield one term for each micro-batch, and then the dummy passes that keep the ranks in step."""
        yield Term(None, {"loss": 0.0})  # so that a batch of only filler rows still reports a loss
        all_rows = range(len(batch["lengths"]))
        max_tokens, passes = self._setup.passes.tokens, []
        count = max(max_tokens // self._setup.manifest.capacity, 1)
        for rows in (all_rows[start : start + count] for start in all_rows[::count]):
            samples = self._make_micro_batch(batch, rows)
            descriptions = (ids for row in rows for ids in batch["description_ids"][row])
            for micro_batch in samples.cut(max_tokens) if samples else ():
                passes.append((micro_batch, list(islice(descriptions, len(micro_batch.lengths)))))
        num_dummy_passes = self._setup.ranks.lacking(len(passes))
        for micro_batch, description_ids in passes:
            self._setup.passes.begin(
                self.module, len(micro_batch.input_ids), is_divisible=len(description_ids) > 1
            )
            loss = self._compute_token_losses(micro_batch, description_ids).sum() / batch["denominator"]
            yield Term(loss, {"loss": loss.detach(), "tokens": len(micro_batch.input_ids)})
        for _ in range(num_dummy_passes):
            channels = torch.zeros(2, len(CHANNEL_SIZES), dtype=torch.long, device=self._setup.device)
            zeros = channels[:, 0]  # as the ids, two PAD tokens, and as their loss weights
            dummy = MicroBatch(zeros, zeros, [2], {"channels": channels})
            yield Term(self._compute_token_losses(dummy, [[0]]).sum())

    def layout(self) -> FsdpLayout:
        """Leave the text encoder unsharded, because it is called outside the model's `forward`."""
        return FsdpLayout(self.module, unsharded=[self.module.text_encoder], dtype=self._dtype)

    def evaluate(self, scoring: Scoring) -> MusicMetrics:
        """Return the held-out losses, and write those of each example to `examples.jsonl`."""
        sums_by_example = self._sum_losses(scoring)
        sums_by_source = defaultdict(list)
        for (source, _), sums in sums_by_example.items():
            sums_by_source[source].append(sums)
        if sums_by_example:
            _write_example_losses(scoring.folder / "examples.jsonl", sums_by_example)
        return {
            **_average_losses(sums_by_example.values()),
            "sources": {source: _average_losses(sums) for source, sums in sums_by_source.items()},
        }

    def save(self, folder: Path) -> None:
        """Save the model, with its text encoder, and the tokenizer of the descriptions."""
        self.module.config.has_tempo_changes = True
        self.module.to(DTYPES[self._setup.training.save_precision or "fp32"])  # most of its weights are new
        self.module.save_pretrained(folder)
        AutoTokenizer.from_pretrained(self._setup.model.folder).save_pretrained(folder)

    def _sum_losses(self, scoring: Scoring) -> _SumsByExample:
        """Run each held-out row twice: with its samples' descriptions, and with swapped ones.

        This also adds each record's loss to `scoring.units`.
        """
        batches = cast(list[MusicBatch], list(scoring.held_out))
        swaps = _shuffle_descriptions(batches)
        sums_by_example: dict[tuple[str, str], _LossSums] = defaultdict(_LossSums)
        with progress.open_bar("evaluate", len(batches), "step") as bar:
            for batch, rows in zip(batches, scoring.held_out.rows(), strict=True):
                for row, source_index in enumerate(batch["source"]):
                    micro_batch = self._make_micro_batch(batch, range(row, row + 1))
                    if not micro_batch:
                        continue
                    source = self._setup.manifest.sources[source_index].name
                    description_ids = batch["description_ids"][row]
                    shuffled_ids = [swaps[tuple(ids)] for ids in description_ids]
                    losses = self._compute_token_losses(micro_batch, description_ids)
                    shuffled_losses = self._compute_token_losses(micro_batch, shuffled_ids)
                    stacked = torch.stack([losses, shuffled_losses, micro_batch.weights])  # [3, tokens]
                    samples = stacked.split(micro_batch.lengths, 1)
                    for (shard, index), sample in zip(rows[row].samples, samples, strict=True):
                        loss, loss_shuffled, tokens = sample.sum(1).tolist()
                        scoring.units.add("loss", shard.value("record_id", index).hex(), loss, tokens)
                        sums = sums_by_example[source, shard.value("id", index)]
                        sums.loss += loss
                        sums.loss_shuffled += loss_shuffled
                        sums.tokens += tokens
                bar.update()
        return sums_by_example

    def _make_micro_batch(self, batch: MusicBatch, rows: range) -> MicroBatch | None:
        """Return the samples of `rows` without padding, on the device, or None if all rows are fillers."""
        return make_micro_batch(batch, rows, self._setup.device, ["channels"])

    def _compute_token_losses(
        self, micro_batch: MicroBatch, description_ids: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        """Return each token's cross-entropy times its loss weight, shape `[tokens]`.

        The first token of a sample has weight 0, so no loss comes from predicting across two samples.
        """
        descriptions = [self._encode_description(tuple(ids)) for ids in description_ids]  # T5 overflows fp16
        with autocast(self._setup.device, self._dtype):
            logits = self.module(micro_batch.columns["channels"], micro_batch.lengths, descriptions)
        losses = cross_entropy(logits[:-1].float(), micro_batch.input_ids[1:], reduction="none")
        return torch.cat([losses.new_zeros(1), losses]) * micro_batch.weights


def _build_music_model(decoder: DecoderSettings | None, setup: Setup) -> Any:
    """Load `setup.model` if it is a music model, or else add a new decoder to it as a text encoder."""
    # The model is small, so it is always held whole and in fp32.
    options = replace(setup.load_options, dtype=torch.float32, purpose="train", is_sharded=False)
    if setup.model.config.get("model_type") == MODEL_TYPE:
        if decoder and not dict(decoder).items() <= setup.model.config.items():
            log.warning("%s has a decoder already, so `train.decoder` is not used.", setup.model.name)
        return load_model(AutoModel, setup.model, options)
    if setup.model.config.get("vision_config"):
        raise JobError(f"model: {setup.model.name} is no text encoder. Name one such as google-t5/t5-small.")
    encoder = load_model(AutoModelForTextEncoding, setup.model, options)
    model = MusicModel(MusicConfig(encoder.config.to_dict(), **dict(decoder or DecoderSettings())))
    model.text_encoder.load_state_dict(encoder.state_dict())
    return model


def _shuffle_descriptions(batches: Sequence[MusicBatch]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """Map each distinct description to the next in a seeded cycle: to another one, if there is another."""
    distinct = list(
        dict.fromkeys(tuple(ids) for batch in batches for row in batch["description_ids"] for ids in row)
    )
    cycle = [distinct[index] for index in permutation(len(distinct), "descriptions").tolist()]
    return dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))


def _write_example_losses(path: StorePath, sums_by_example: _SumsByExample) -> None:
    lines = [
        {
            "format": FORMAT,
            "source": source,
            "id": example_id,
            "loss": sums.loss / sums.tokens,
            "loss_shuffled": sums.loss_shuffled / sums.tokens,
            "tokens": int(sums.tokens),
        }
        for (source, example_id), sums in sums_by_example.items()
    ]
    write_file(path, "".join(json.dumps(line) + "\n" for line in lines).encode())


def _average_losses(examples: Collection[_LossSums]) -> LossMetrics:
    """Return the mean losses over all trained tokens of `examples`."""
    tokens = sum(sums.tokens for sums in examples)
    scores = loss_metrics(sum(sums.loss for sums in examples), tokens)
    return {
        "loss": scores["loss"],
        "perplexity": scores["perplexity"],
        "loss_shuffled": sum(sums.loss_shuffled for sums in examples) / tokens if tokens else None,
    }
