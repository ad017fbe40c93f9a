"""The logprobs of the reference model, for the preference losses and the KL penalty."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace import progress
from headrace.errors import JobError, TokenizerMismatchError
from headrace.models import Model
from headrace.models.lifetime import release_memory
from headrace.parallel.ranks import Ranks
from headrace.plugin.learner import Setup
from headrace.plugins.language.logprobs import ModelRunner
from headrace.plugins.language.model import disable_dropout, load_language_model
from headrace.plugins.language.rows import TokenSequence
from headrace.store.reply_cache import ReplyCache

log = logging.getLogger(__name__)

_WINDOW_TOKENS = 1 << 21
"""How many tokens are sorted together, so that the sequences of one prompt share it."""


class Reference:
    """Gives the logprobs of sequences under `model`, computing each once.

    The policy computes them itself while it has the reference's weights, which under LoRA it has whenever its
    adapter is off. Otherwise the reference is loaded, run on all that is missing, and freed again.

    With `per_token`, a sequence has a logprob for each target, and else only their sum.
    """

    def __init__(
        self, model: Model, setup: Setup, policy: ModelRunner, module: Any, *, per_token: bool
    ) -> None:
        self._model = model
        self._setup = setup
        self._policy = policy
        self._module = module
        self._per_token = per_token
        self._is_start = model.identity == setup.model.identity
        if self._is_start and setup.training.init == "random":
            raise JobError(
                "train.init: the reference is the model that the run starts from, and random weights are "
                "none. Name one with `train.reference`."
            )
        self._round: dict[str, bytes] = {}

    @property
    def is_policy(self) -> bool:
        """Whether the model under evaluation is the reference itself."""
        return self._is_start and self._setup.purpose == "infer"

    def prepare_run(self, sequences: Iterable[TokenSequence]) -> None:
        """Compute what the store lacks, on all ranks together. The policy must not have taken a step."""
        with self._stored:
            count = self._compute(sequences, self._stored, self._setup.ranks, is_untrained=True)
        log.info("The reference has scored %d sequences. Any others were cached.", count)

    def prepare_round(self, sequences: Iterable[TokenSequence], temperature: float) -> None:
        """Compute this rank's logprobs of one round. They will not recur, so they are not stored."""
        self._round = {}
        self._compute(sequences, self._round, Ranks(), temperature)

    def find_logprobs(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[Tensor]:
        """Return each sequence's logprobs. This rank computes and stores any that were not prepared."""
        keys = [_identify(sequence, temperature) for sequence in sequences]
        unprepared = [each for each, key in zip(sequences, keys, strict=True) if key not in self._round]
        if unprepared:
            with self._stored:
                self._compute(unprepared, self._stored, Ranks(), temperature)
        values = (self._round.get(key) or self._stored[key] for key in keys)
        return [torch.from_numpy(np.frombuffer(value, "<f4").copy()) for value in values]

    @cached_property
    def _stored(self) -> ReplyCache[bytes]:
        setup = self._setup
        processor = setup.manifest.recipes[setup.manifest.kind].get("processor")
        is_quantized = bool(self._is_start and setup.training.quantize and setup.purpose == "train")
        key = (
            "logprobs",
            self._model.identity,
            setup.training.precision,
            is_quantized,
            processor,
            self._per_token,
        )
        return ReplyCache(setup.store, key, bytes)

    def _compute(
        self,
        sequences: Iterable[TokenSequence],
        cache: ReplyCache[bytes] | dict[str, bytes],
        ranks: Ranks,
        temperature: float = 1.0,
        *,
        is_untrained: bool = False,
    ) -> int:
        """Add the sequences that the cache lacks, and return their number. All `ranks` pass the same ones."""
        count = 0
        with ExitStack() as stack:
            runner = None
            for window in _iter_windows(sequences, temperature):
                lacking = ranks.gather_objects([key for key in window if key not in cache])
                missing = sorted(set().union(*lacking), key=lambda key: window[key].ids.numpy().tobytes())
                share = missing[
                    len(missing) * ranks.rank // ranks.size : len(missing) * (ranks.rank + 1) // ranks.size
                ]
                if share:
                    runner = runner or stack.enter_context(self._open(is_untrained=is_untrained))
                    with progress.open_bar("reference", len(share), "sequence") as bar:
                        for index, logprobs in runner.iter_logprobs(
                            [window[key] for key in share], temperature
                        ):
                            values = logprobs if self._per_token else logprobs.double().sum()
                            cache[share[index]] = values.numpy().astype("<f4").tobytes()
                            bar.update()
                for computed in ranks.gather_objects({key: cache[key] for key in share}):
                    cache.update(computed)
                count += len(missing)
        return count

    @contextmanager
    def _open(self, *, is_untrained: bool) -> Iterator[ModelRunner]:
        """Give a runner that has the reference's weights."""
        setup = self._setup
        is_restorable = self._is_start and not setup.is_sharded and (is_untrained or setup.training.lora)
        if self.is_policy or is_restorable:
            adapter_off: AbstractContextManager[object] = (
                self._module.disable_adapter() if setup.training.lora else nullcontext()
            )
            was_training = self._module.training
            self._module.eval()
            try:
                with adapter_off:
                    yield self._policy
            finally:
                self._module.train(was_training)
            return
        runner = self._load()
        try:
            yield runner
        finally:
            runner.close()
            release_memory()

    def _load(self) -> ModelRunner:
        training = self._setup.training.model_copy(update={"lora": None, "init": "pretrained"})
        setup = replace(self._setup, model=self._model, training=training, purpose="infer", is_sharded=False)
        try:
            model, processor = load_language_model(setup)
        except TokenizerMismatchError:
            raise JobError(
                f"train.reference: {self._model.name} has another tokenizer than the job's model."
            ) from None
        disable_dropout(model)
        return ModelRunner(model, processor, setup, needs_trees=True)


def _identify(sequence: TokenSequence, temperature: float) -> str:
    return f"{sequence.digest()} {temperature:g}"


def _iter_windows(
    sequences: Iterable[TokenSequence], temperature: float
) -> Iterator[dict[str, TokenSequence]]:
    """Yield the distinct sequences by key, some at a time."""
    window: dict[str, TokenSequence] = {}
    tokens = 0
    for sequence in sequences:
        window[_identify(sequence, temperature)] = sequence
        tokens += len(sequence.ids)
        if tokens >= _WINDOW_TOKENS:
            yield window
            window, tokens = {}, 0
    yield window
