"""The forward pass on a micro-batch, with logits only at the positions that predict a trained token."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.causal.attention import WINDOW_SETTINGS, CannotPackError, Packing, packed_attention
from headrace.causal.micro_batch import MicroBatch

log = logging.getLogger(__name__)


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
    result of the plain forward pass:

    - Packing (`is_packing_safe`) runs several samples as one sequence.
    - Prefix sharing (`can_share_prefixes`) runs them as a prefix tree.
    - A plain head (`has_plain_head`) lets the caller apply the LM head to the hidden states, in chunks.

    Call it on each micro-batch that `split` returns, inside the block of `attention`.
    """

    def __init__(self, model: Any, seq_len: int) -> None:
        self.model = model
        self.head: torch.nn.Module = model.get_output_embeddings()
        self._config = model.config.get_text_config()
        self._router_loss_coef = getattr(self._config, "router_aux_loss_coef", None) or 0.0
        self.is_packing_safe = False
        self.has_plain_head = False
        self._is_sharing_safe = False
        self._sliding_window: int | None = None
        was_training = model.training
        model.eval()
        try:
            self._probe(seq_len)
        finally:
            model.train(was_training)

    def attention(self, micro_batch: MicroBatch | None = None) -> AbstractContextManager[None]:
        """Return the context in which to run both the forward and the backward pass of a micro-batch."""
        return packed_attention(self.model) if self._is_packed(micro_batch) else nullcontext()

    def split(self, micro_batch: MicroBatch) -> list[MicroBatch]:
        """Return the micro-batch itself if it can run packed, and otherwise one for each of its samples."""
        return [micro_batch] if self._is_packed(micro_batch) else list(micro_batch.unbatch())

    def can_share_prefixes(self, micro_batch: MicroBatch) -> bool:
        """Return whether the samples may run as prefix trees.

        Tree attention applies no sliding window, so no sample may be longer than the model's.
        """
        if not self._is_sharing_safe:
            return False
        return not self._sliding_window or max(micro_batch.lengths) <= self._sliding_window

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
        self, micro_batch: MicroBatch, packing: Packing, *, return_hidden: bool = False, wrapper: Any = None
    ) -> ForwardOutput:
        """Call the model, with a hook that narrows the LM head's input to the predicting positions."""
        kwargs: dict[str, Any] = {"use_cache": False, **micro_batch.image_inputs}
        if self._is_packed(micro_batch):
            kwargs |= {"position_ids": micro_batch.position_ids[None], "packing": packing}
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

    def _probe(self, seq_len: int) -> None:
        """Try each shortcut on three short random samples, and record which are safe."""
        device = self.model.device
        lengths = [min(length, seq_len) for length in (7, 12, 5)]
        vocab_size = self.model.get_input_embeddings().weight.shape[0]
        ids = torch.randint(vocab_size, (sum(lengths),), generator=torch.Generator().manual_seed(0))
        weights = torch.cat([torch.arange(length) > 0 for length in lengths])
        probe = MicroBatch(ids.to(device), weights.to(device), lengths)
        with torch.no_grad():
            samples = list(probe.unbatch())
            results = [self.model(input_ids=sample.input_ids[None], use_cache=False) for sample in samples]
            unpacked_logits = torch.cat([result.logits[0, :-1] for result in results])
            hidden = self(samples[0], return_hidden=True).values
            logits = self(samples[0]).values
            if hidden.shape != logits.shape:
                # Some models scale or cap their logits after the head.
                self.has_plain_head = torch.equal(self.head(hidden[None])[0], logits)

        self.is_packing_safe = True
        try:
            self._check_packing(probe, unpacked_logits, seq_len)
        except (CannotPackError, RuntimeError, TypeError, ValueError, KeyError) as error:
            self.is_packing_safe = False
            cause = str(error).strip().partition("\n")[0]
            log.warning("%s runs unpacked, a sample at a time: %s.", type(self.model).__name__, cause)
            return
        if self._is_stochastic(probe):
            return
        try:
            self._is_sharing_safe = self._tree_matches_packing(probe)
        except Exception as error:  # on CUDA this compiles a kernel, which can fail in many ways
            log.warning("Shared prefixes are computed for each sample: %s.", repr(error)[:200])

    def _check_packing(self, probe: MicroBatch, unpacked_logits: Tensor, seq_len: int) -> None:
        """Raise `CannotPackError` unless packing changes nothing. Also record the model's sliding window."""
        packing = Packing(probe.lengths, probe.input_ids.device)
        with self.attention(), torch.enable_grad(), _capture_embeddings(self.model) as embeddings:
            packed_logits = self._run(probe, packing).values
            later_logits = packed_logits[probe.lengths[0] - 1 :]  # those of all samples but the first
            (gradient,) = torch.autograd.grad(later_logits.float().square().sum(), embeddings[0])
        # Rounding can hide a weak leak in the logits. In the gradient, no leak means exactly zero.
        if gradient[0, : probe.lengths[0]].any():
            raise CannotPackError("one sample of a packed row can see another")
        if not is_close(packed_logits, unpacked_logits):
            raise CannotPackError("a packed row does not give the logits of its samples alone")
        # The probe is too short to meet a window, so look for one that the attention function is not told of.
        windows = {name: getattr(self._config, name, None) for name in WINDOW_SETTINGS}
        self._sliding_window = packing.min_window
        if packing.min_window:
            del windows["sliding_window"]
        if any(isinstance(size, int) and 0 < size < seq_len for size in windows.values()):
            raise CannotPackError("its attention window is a part of its mask")

    def _is_stochastic(self, probe: MicroBatch) -> bool:
        """Return whether the model draws random numbers in training mode, as dropout does.

        Samples that shared a prefix would share those draws too, so such a model gets no prefix trees.
        """
        device = self.model.device
        is_cuda = device.type == "cuda"
        rng_state = partial(torch.cuda.get_rng_state, device) if is_cuda else torch.get_rng_state
        with torch.no_grad(), torch.random.fork_rng([device] if is_cuda else []), self.attention():
            before = rng_state()
            self.model.train()
            self(probe)
            self.model.eval()
            return not torch.equal(before, rng_state())

    def _tree_matches_packing(self, probe: MicroBatch) -> bool:
        """Return whether a small prefix tree gives the logits and gradients of the same samples packed."""
        # Four samples of one length, which begin with the same 1, 2, 3 and 4 tokens.
        samples = [sample.input_ids for sample in probe.unbatch()]
        length = min(probe.lengths[0], self._sliding_window or probe.lengths[0])
        suffixes = enumerate([*samples, samples[0]], 1)
        ids = torch.cat([torch.cat([samples[0][:shared], suffix])[:length] for shared, suffix in suffixes])
        weights = (torch.arange(len(ids), device=ids.device) % length) > 0
        (merged,) = MicroBatch(ids, weights, [length] * (len(ids) // length)).to_prefix_trees(len(ids))
        with self.attention(), torch.enable_grad(), _capture_embeddings(self.model) as embeddings:
            tree_logits = self(merged).values
            packed_logits = self(replace(merged, tree=None)).values
            loss = torch.cat([tree_logits, packed_logits]).float().square().sum()
            grads = torch.autograd.grad(loss, embeddings)
        # A shared token's gradient must be the sum of those of its copies.
        assert merged.tree is not None
        indices = torch.from_numpy(merged.tree.inverse_indices).to(ids.device)
        summed_grads = torch.zeros_like(grads[0]).index_add(1, indices, grads[1])
        return is_close(tree_logits, packed_logits) and is_close(grads[0], summed_grads)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two results differ, in relative norm, by no more than rounding explains."""
    tolerance = 5e-2 if actual.dtype != torch.float32 or actual.is_cuda else 1e-3
    return bool((actual.float() - expected).norm() <= tolerance * expected.float().norm())


@contextmanager
def _capture_embeddings(model: Any) -> Iterator[list[Tensor]]:
    """Collect the input embeddings `[1, tokens, hidden]` of each pass, as leaves that require a gradient."""
    embeddings: list[Tensor] = []

    def capture(_: torch.nn.Module, inputs: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()  # the model may change it in place, which a leaf forbids

    with model.get_input_embeddings().register_forward_hook(capture):
        yield embeddings
