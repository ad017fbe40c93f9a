"""The forward pass on a micro-batch, with logits only at the positions that predict a trained token."""

import logging
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.causal.attention import CannotPackError, Packing, packed_attention
from headrace.causal.kernels import is_close
from headrace.causal.limits import Limits
from headrace.causal.micro_batch import MicroBatch
from headrace.models.passes import is_out_of_memory
from headrace.models.placement import computing_in_fp32

log = logging.getLogger(__name__)

_LOGIT_MAGNIFIER = 1e4


@dataclass(frozen=True)
class ForwardOutput:
    """The result of a forward pass, with one row for each trained token (target) of the micro-batch."""

    values: Tensor
    """The logits `[targets, vocabulary]`, or the hidden states `[targets, hidden]` that the LM head takes."""
    router_loss: Tensor | None
    """The load-balancing loss of a mixture of experts, times its coefficient."""


class Forward:
    """Runs a `transformers` causal language model on micro-batches, with the shortcuts that are safe for it.

    The constructor probes the model with a few random samples, and allows each shortcut only if it gives the
    result of the plain forward pass. The probe computes in fp32, so rounding decides nothing:

    - Packing (`is_packing_safe`) runs several samples as one sequence.
    - Prefix sharing (`can_share_prefixes`) runs them as a prefix tree.
    - A plain head (`has_plain_head`) lets the caller apply the LM head to the hidden states, in chunks.

    Call it on each micro-batch that `split` returns, inside the block of `attention`.
    """

    def __init__(self, model: Any, seq_len: int, *, needs_trees: bool = True) -> None:
        self.model = model
        self.head: torch.nn.Module = model.get_output_embeddings()
        self._config = model.config.get_text_config()
        self._router_loss_coef = getattr(self._config, "router_aux_loss_coef", None) or 0.0
        self.is_packing_safe = False
        self.has_plain_head = False
        self.limits = Limits.of(model)
        self._sharing_obstacle: str | None = "it does not pack"
        self._sliding_window: int | None = None
        was_training = model.training
        model.eval()
        try:
            with computing_in_fp32(model):
                self._probe(seq_len, needs_trees)
        finally:
            model.train(was_training)

    def __str__(self) -> str:
        """Say what the probe has decided."""
        name = type(self.model).__name__
        if not self.is_packing_safe:
            return f"{name} runs a sample at a time."
        if self._sharing_obstacle:
            return f"{name} packs samples, but computes shared prefixes for each: {self._sharing_obstacle}."
        return f"{name} packs samples, and computes shared prefixes once."

    def attention(self, micro_batch: MicroBatch | None = None) -> AbstractContextManager[None]:
        """Return the context in which to run both the forward and the backward pass of a micro-batch."""
        return packed_attention(self.model) if self._is_packed(micro_batch) else nullcontext()

    def split(self, micro_batch: MicroBatch, max_tokens: int = sys.maxsize) -> list[MicroBatch]:
        """Cut samples into passes of at most `max_tokens`. Those that cannot run packed have one each."""
        if not self._is_packed(micro_batch):
            return list(micro_batch.unbatch())
        return micro_batch.cut(min(max_tokens, self.limits.pass_tokens), self.limits.sample_tokens)

    def can_share_prefixes(self, micro_batch: MicroBatch) -> bool:
        """Return whether the samples may run as prefix trees, of at most `limits.pass_tokens`.

        Tree attention applies no sliding window, so no sample may be longer than the model's.
        """
        max_length = min(self._sliding_window or sys.maxsize, self.limits.sample_tokens)
        return not self._sharing_obstacle and max(micro_batch.lengths) <= max_length

    def __call__(
        self, micro_batch: MicroBatch, *, return_hidden: bool = False, wrapper: Any = None
    ) -> ForwardOutput:
        """Run the model, and return the logits that predict the micro-batch's targets.

        With `return_hidden`, which needs `has_plain_head`, return the LM head's input instead. `wrapper` is a
        module to call in place of the model, such as its `DistributedDataParallel`.
        """
        packing = Packing(micro_batch.lengths, micro_batch.input_ids.device, micro_batch.tree)
        return self._run(micro_batch, packing, return_hidden=return_hidden, wrapper=wrapper)

    def _is_packed(self, micro_batch: MicroBatch | None) -> bool:
        """Return whether a micro-batch runs with packed attention.

        Models position and mask image tokens in their own ways, so samples with images run one at a time. The
        exception is a prefix tree, whose result the caller must check.
        """
        if micro_batch and any(micro_batch.images) and not micro_batch.tree:
            return False
        return self.is_packing_safe

    def _run(
        self,
        micro_batch: MicroBatch,
        packing: Packing,
        *,
        return_hidden: bool = False,
        wrapper: Any = None,
        positions: Tensor | None = None,
    ) -> ForwardOutput:
        """Call the model, with a hook that narrows the LM head's input to the predicting positions."""
        kwargs: dict[str, Any] = {"use_cache": False, **micro_batch.image_inputs}
        if self._is_packed(micro_batch):
            positions = micro_batch.position_ids if positions is None else positions
            kwargs |= {"position_ids": positions[None], "packing": packing}
        if self._router_loss_coef and self.model.training:
            kwargs["output_router_logits"] = True
        hidden: list[Tensor] = []  # stays empty if the model does not call its head as a module

        def select_predictors(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0][:, micro_batch.predictor_indices])
            # The head cannot be skipped, so it gets a single position when its logits are not needed.
            return hidden[0][:, :1] if return_hidden else hidden[0]

        with self.head.register_forward_pre_hook(select_predictors):
            result = (wrapper or self.model)(input_ids=micro_batch.computed_ids[None], **kwargs)
        logits = result.logits[0] if hidden else result.logits[0, micro_batch.predictor_indices]
        aux_loss = getattr(result, "aux_loss", None)
        router_loss = self._router_loss_coef * aux_loss if isinstance(aux_loss, Tensor) else None
        return ForwardOutput(hidden[0][0] if return_hidden and hidden else logits, router_loss)

    def _probe(self, seq_len: int, needs_trees: bool) -> None:
        """Try each shortcut on three short random samples, and record which are safe."""
        device = self.model.device
        lengths = [min(length, seq_len, self.limits.sample_tokens) for length in (7, 12, 5)]
        vocab_size = self.model.get_input_embeddings().weight.shape[0]
        ids = torch.randint(vocab_size, (sum(lengths),), generator=torch.Generator().manual_seed(0))
        weights = torch.cat([torch.arange(length) > 0 for length in lengths])
        probe = MicroBatch(ids.to(device), weights.to(device), lengths)
        unpacked_logits = self._run_alone(probe)
        first = next(probe.unbatch())
        hidden = self(first, return_hidden=True).values
        expected = unpacked_logits[: len(hidden)]
        if hidden.shape != expected.shape:
            # Some models scale their logits after the head, or cap them, which only large ones show.
            with self.head.register_forward_hook(lambda _, __, logits: logits * _LOGIT_MAGNIFIER):
                self.has_plain_head = is_close(self(first).values, self.head(hidden), 1e-5)

        self.is_packing_safe = True
        try:
            self._check_packing(probe, unpacked_logits, seq_len)
        except (CannotPackError, RuntimeError, TypeError, ValueError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            self.is_packing_safe = False
            cause = str(error).strip().partition("\n")[0]
            log.warning("%s runs unpacked, a sample at a time: %s.", type(self.model).__name__, cause)
            return
        if not needs_trees:
            self._sharing_obstacle = "it has not been probed for that"
        elif self._is_stochastic(probe):
            self._sharing_obstacle = "training draws random numbers, as dropout does"
        elif not self._tree_matches_packing(probe):
            self._sharing_obstacle = "a prefix tree does not give the logits of its samples"
        else:
            self._sharing_obstacle = None

    def _run_alone(self, probe: MicroBatch) -> Tensor:
        """Return the logits of each sample from the model's own forward pass."""
        results = [self.model(input_ids=each.input_ids[None], use_cache=False) for each in probe.unbatch()]
        return torch.cat([result.logits[0, :-1] for result in results])

    def _check_packing(self, probe: MicroBatch, unpacked_logits: Tensor, seq_len: int) -> None:
        """Raise `CannotPackError` unless packing changes nothing. Also record the model's sliding window."""
        packing, first = Packing(probe.lengths, probe.input_ids.device), probe.lengths[0]

        def poison(_: torch.nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
            return torch.cat([embeddings[:, :first] * torch.nan, embeddings[:, first:]], 1)

        # The first sample moves to the last positions that packing will use. The others must not notice.
        positions = probe.position_ids
        positions[:first] += min(seq_len, self.limits.sample_tokens) - first
        with self.attention():
            packed_logits = self._run(probe, packing).values
            with self.model.get_input_embeddings().register_forward_hook(poison):
                later_logits = self._run(probe, packing, positions=positions).values[first - 1 :]
        # However weak a leak is, it spreads the first sample's NaN.
        if later_logits.isnan().any():
            raise CannotPackError("one sample of a packed row can see another")
        if not is_close(packed_logits, unpacked_logits):
            raise CannotPackError("a packed row does not give the logits of its samples alone")
        if not is_close(later_logits, packed_logits[first - 1 :]):
            raise CannotPackError("a long sample changes the logits of the others in its row")
        # The probe is too short to meet a window, so look for one that the attention function is not told of.
        windows = dict(self.limits.windows)
        self._sliding_window = packing.min_window
        if packing.min_window:
            windows.pop("sliding_window", None)
        if any(size < seq_len for size in windows.values()):
            raise CannotPackError("its attention window is a part of its mask")

    def _is_stochastic(self, probe: MicroBatch) -> bool:
        """Return whether the model draws random numbers in training mode, as dropout does.

        Samples that shared a prefix would share those draws too, so such a model gets no prefix trees.
        """
        device = self.model.device
        is_cuda = device.type == "cuda"
        rng_state = partial(torch.cuda.get_rng_state, device) if is_cuda else torch.get_rng_state
        with torch.random.fork_rng([device] if is_cuda else []), self.attention():
            before = rng_state()
            self.model.train()
            self(probe)
            self.model.eval()
            return not torch.equal(before, rng_state())

    def _tree_matches_packing(self, probe: MicroBatch) -> bool:
        """Return whether a small prefix tree gives the logits of the same samples packed."""
        # Four samples of one length, which begin with the same 1, 2, 3 and 4 tokens.
        samples = [sample.input_ids for sample in probe.unbatch()]
        length = min(probe.lengths[0], self._sliding_window or probe.lengths[0])
        suffixes = enumerate([*samples, samples[0]], 1)
        ids = torch.cat([torch.cat([samples[0][:shared], suffix])[:length] for shared, suffix in suffixes])
        weights = (torch.arange(len(ids), device=ids.device) % length) > 0
        (merged,) = MicroBatch(ids, weights, [length] * (len(ids) // length)).to_prefix_trees(len(ids))
        with self.attention():
            try:
                return is_close(self(merged).values, self(replace(merged, tree=None)).values)
            except RuntimeError as error:  # the CPU's kernel needs keys and values of one width
                if is_out_of_memory(error):
                    raise
                return False
