"""Trains and scores the decoder of music."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoModelForTextEncoding, AutoTokenizer

from headrace import progress
from headrace.causal.micro_batch import MicroBatch, make_micro_batch
from headrace.errors import JobError
from headrace.models.loading import build_model, enable_activation_checkpointing
from headrace.models.precision import autocast
from headrace.parallel.fsdp import FsdpLayout
from headrace.plans.batch import Batch
from headrace.plans.seeds import permutation
from headrace.plugin.learner import Learner, Scoring, Setup, Term, load_options
from headrace.plugins.language.learner import loss_scores
from headrace.plugins.language.model import check_tokenizer
from headrace.plugins.music.model import MusicConfig, MusicModel
from headrace.plugins.music.settings import MODEL_TYPE, Decoder, NextEventSettings
from headrace.plugins.music.vocabulary import CHANNELS
from headrace.scores import Metrics
from headrace.store.paths import write_file

log = logging.getLogger(__name__)

FORMAT = 1

_MICRO_TOKENS = {"cpu": 4096, "cuda": 65536}
_KEPT_DESCRIPTIONS = 8192


class MusicLearner(Learner):
    module: MusicModel

    def __init__(self, settings: NextEventSettings, setup: Setup) -> None:
        self._setup, recipe = setup, setup.manifest.recipes[setup.manifest.kind]
        check_tokenizer(setup, recipe["vocabulary"])
        self.module = _model(settings.decoder, setup).to(setup.device)
        self.module.config.update({name: recipe[name] for name in ("seq_len", "description_len")})
        self.module.text_encoder.requires_grad_(False)
        # Each is encoded alone, so its states do not depend on its batch, or on whether they were kept.
        self._describe = lru_cache(_KEPT_DESCRIPTIONS)(self.module.describe)
        self._micro_rows = setup.execution.micro_rows or max(
            _MICRO_TOKENS[setup.device.type] // recipe["seq_len"], 1
        )

    def terms(self, batch: Batch) -> Iterator[Term]:
        rows = range(len(batch["lengths"]))
        yield Term(None, {"loss": 0.0})  # all that a filler batch gives
        device, runs = self._setup.device, [rows[n : n + self._micro_rows] for n in rows[:: self._micro_rows]]
        passes = [
            (some, samples)
            for some in runs
            if (samples := make_micro_batch(batch, some, device, ["channels"]))
        ]
        fillers = self._setup.ranks.lacking(len(passes))
        for some, samples in passes:
            descriptions = [ids for row in some for ids in batch["description_ids"][row]]
            loss = self._losses(samples, descriptions).sum() / batch["denominator"]
            yield Term(loss, {"loss": loss.detach(), "tokens": len(samples.input_ids)})
        for _ in range(fillers):
            channels = torch.zeros(2, len(CHANNELS), dtype=torch.long, device=device)
            yield Term(
                self._losses(
                    MicroBatch(channels[:, 0], channels[:, 0], [2], {"channels": channels}), [[0]]
                ).sum()
            )

    def layout(self) -> FsdpLayout:
        return FsdpLayout(self.module, whole=[self.module.text_encoder])

    def evaluate(self, scoring: Scoring) -> Metrics:
        """`loss_shuffled` takes another example's description. If it is no higher, they are unused."""
        batches, sources = list(scoring.held_out), self._setup.manifest.sources
        described = list(
            dict.fromkeys(tuple(ids) for b in batches for row in b["description_ids"] for ids in row)
        )
        ring = [described[number] for number in permutation(len(described), "descriptions").tolist()]
        others = dict(zip(ring, ring[1:] + ring[:1], strict=True))

        sums: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        with progress.bar("evaluate", len(batches), "step") as bar:
            for batch in batches:
                for row, source in enumerate(batch["source"]):
                    if samples := make_micro_batch(
                        batch, range(row, row + 1), self._setup.device, ["channels"]
                    ):
                        own = batch["description_ids"][row]
                        shuffled = [others[tuple(ids)] for ids in own]
                        values = torch.stack(
                            [self._losses(samples, own), self._losses(samples, shuffled), samples.weights]
                        )
                        for name, each in zip(
                            batch["ids"][row], values.split(samples.lengths, 1), strict=True
                        ):
                            key = sources[source].name, name
                            sums[key] = [a + b for a, b in zip(sums[key], each.sum(1).tolist(), strict=True)]
                bar.update()
        lines = [
            {
                "format": FORMAT,
                "source": source,
                "id": name,
                "loss": loss / size,
                "loss_shuffled": other / size,
                "tokens": int(size),
            }
            for (source, name), (loss, other, size) in sums.items()
        ]
        for key, (loss, _, size) in sums.items():
            scoring.units.add("loss", " ".join(key), loss, size)
        if lines:
            write_file(
                scoring.folder / "examples.jsonl", "".join(json.dumps(line) + "\n" for line in lines).encode()
            )
        each_source = {name: _scores([v for key, v in sums.items() if key[0] == name]) for name, _ in sums}
        return dict(_scores(list(sums.values()))) | {"sources": each_source}

    def save(self, folder: Path) -> None:
        self.module.save_pretrained(folder)
        AutoTokenizer.from_pretrained(self._setup.model.folder).save_pretrained(folder)

    def _losses(self, samples: MicroBatch, descriptions: Sequence[Sequence[int]]) -> torch.Tensor:
        """For each token, its weighted loss."""
        with autocast(self._setup.device):
            logits = self.module(
                samples.columns["channels"], samples.lengths, [self._describe(tuple(d)) for d in descriptions]
            )
        losses = cross_entropy(logits[:-1].float(), samples.input_ids[1:], reduction="none")
        return torch.cat([losses.new_zeros(1), losses]) * samples.weights


def _model(decoder: Decoder | None, setup: Setup) -> Any:
    """A trained model goes on as it is. A text encoder gets a new decoder."""
    if setup.model.config.get("model_type") == MODEL_TYPE:
        if decoder and not dict(decoder).items() <= setup.model.config.items():
            log.warning("%s has a decoder already, so `train.decoder` is not used.", setup.model.name)
        return build_model(AutoModel, setup.model, load_options(setup))
    if setup.model.config.get("vision_config"):
        raise JobError(f"model: {setup.model.name} is no text encoder. Name one such as google-t5/t5-small.")
    encoder = build_model(AutoModelForTextEncoding, setup.model, load_options(setup))
    model = MusicModel(MusicConfig(encoder.config.to_dict(), **dict(decoder or Decoder())))
    model.text_encoder.load_state_dict(encoder.state_dict())
    enable_activation_checkpointing(model, load_options(setup))
    return model


def _scores(sums: list[list[float]]) -> Metrics:
    loss, shuffled, tokens = (sum(each[place] for each in sums) for place in range(3))
    return dict(loss_scores(loss, tokens)) | {"loss_shuffled": shuffled / tokens if tokens else None}
