"""The forward pass, with logits only where there is a target."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from headrace.causal.attention import CannotPack, Packing, packed_attention
from headrace.causal.micro_batch import MicroBatch

log = logging.getLogger(__name__)

_WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")


@dataclass(frozen=True)
class Output:
    values: torch.Tensor
    """[targets, vocabulary] logits, or the [targets, width] states from which the head makes them."""
    router_loss: torch.Tensor | None
    """A mixture of experts' balancing loss, times its coefficient."""


class Forward:
    """Finds out, on the model itself, which shortcuts give the result of its plain forward pass."""

    def __init__(self, model: Any, seq_len: int) -> None:
        self.model = model
        self.head: torch.nn.Module = model.get_output_embeddings()
        self._config = model.config.get_text_config()
        self._router_weight = getattr(self._config, "router_aux_loss_coef", None) or 0.0
        self.packs = self.plain_head = self._shares = False
        self._window: int | None = None
        was_training = model.training
        model.eval()
        try:
            self._probe(seq_len)
        finally:
            model.train(was_training)

    def attention(self, samples: MicroBatch | None = None) -> AbstractContextManager[None]:
        """Holds the forward and the backward pass."""
        return packed_attention(self.model) if self._packed(samples) else nullcontext()

    def split(self, samples: MicroBatch) -> list[MicroBatch]:
        return [samples] if self._packed(samples) else list(samples.apart())

    def shares(self, samples: MicroBatch) -> bool:
        """Whether they may run as prefix trees, in which a sliding window is not applied."""
        return self._shares and max(samples.lengths) <= (self._window or max(samples.lengths))

    def agree(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        coarse = found.dtype != torch.float32 or self.model.device.type == "cuda"
        return bool((found.float() - expected).norm() <= (5e-2 if coarse else 1e-3) * expected.float().norm())

    def __call__(self, samples: MicroBatch, *, states: bool = False, through: Any = None) -> Output:
        """`states` needs `plain_head`. `through` is a wrapper of the model to call, such as DDP's."""
        return self._run(
            samples, Packing(samples.lengths, samples.input_ids.device, samples.tree), states, through
        )

    def _packed(self, samples: MicroBatch | None) -> bool:
        """Models place and mask an image's tokens in their own ways, so outside a tree it runs alone."""
        return self.packs and not (samples and any(samples.images) and not samples.tree)

    def _run(self, samples: MicroBatch, packing: Packing, states: bool, through: Any) -> Output:
        options: dict[str, Any] = {"use_cache": False, **samples.inputs}
        if self._packed(samples):
            options |= {"position_ids": samples.position_ids[None], "packing": packing}
        if self._router_weight and self.model.training:
            options["output_router_logits"] = True
        seen: list[torch.Tensor] = []

        def only_targets(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            seen.append(inputs[0][:, samples.predictors])
            return seen[0][:, :1] if states else seen[0]

        with self.head.register_forward_pre_hook(only_targets):
            result = (through or self.model)(input_ids=samples.computed_ids[None], **options)
        logits = result.logits[0] if seen else result.logits[0, samples.predictors]
        balance = getattr(result, "aux_loss", None)
        router_loss = self._router_weight * balance if isinstance(balance, torch.Tensor) else None
        return Output(seen[0][0] if states and seen else logits, router_loss)

    def _probe(self, seq_len: int) -> None:
        device = self.model.device
        lengths = [min(size, seq_len) for size in (7, 12, 5)]
        count = self.model.get_input_embeddings().weight.shape[0]
        ids = torch.randint(count, (sum(lengths),), generator=torch.Generator().manual_seed(0)).to(device)
        samples = MicroBatch(ids, torch.cat([torch.arange(size) > 0 for size in lengths]).to(device), lengths)
        with torch.no_grad():
            each = [self.model(input_ids=one.input_ids[None], use_cache=False) for one in samples.apart()]
            alone = torch.cat([result.logits[0, :-1] for result in each])
            first = next(samples.apart())
            states, logits = self(first, states=True).values, self(first).values
            # Some models scale or cap their logits after the head.
            self.plain_head = states.shape != logits.shape and torch.equal(self.head(states[None])[0], logits)

        self.packs = True
        try:
            self._check_packing(samples, alone, seq_len)
        except (CannotPack, RuntimeError, TypeError, ValueError, KeyError) as error:
            self.packs = False
            cause = str(error).strip().partition("\n")[0]
            log.warning("%s runs unpacked, a sample at a time: %s.", type(self.model).__name__, cause)
        if self.packs and not self._draws(samples):
            try:
                self._shares = self._sharing_agrees(samples)
            except Exception as error:  # on CUDA this compiles a kernel, which can fail in many ways
                log.warning("Shared prefixes are computed for each sample: %s.", repr(error)[:200])

    def _draws(self, samples: MicroBatch) -> bool:
        """Whether training draws random numbers, as dropout does. Samples must not share those."""
        device = self.model.device
        state = partial(torch.cuda.get_rng_state, device) if device.type == "cuda" else torch.get_rng_state
        with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")), self.attention():
            before = state()
            self.model.train()
            self(samples)
            self.model.eval()
            return not torch.equal(before, state())

    def _sharing_agrees(self, samples: MicroBatch) -> bool:
        each = [one.input_ids for one in samples.apart()]
        size = min(samples.lengths[0], self._window or samples.lengths[0])
        ids = torch.cat(
            [torch.cat([each[0][:n], other])[:size] for n, other in enumerate([*each, each[0]], 1)]
        )
        weights = (torch.arange(len(ids), device=ids.device) % size) > 0
        (tree,) = MicroBatch(ids, weights, [size] * (len(ids) // size)).merged(len(ids))
        with self.attention(), torch.enable_grad(), _embeddings(self.model) as embedded:
            results = [self(one).values for one in (tree, replace(tree, tree=None))]
            slopes = torch.autograd.grad(torch.cat(results).float().square().sum(), embedded)
        assert tree.tree is not None
        places = torch.from_numpy(tree.tree.places).to(ids.device)
        summed = torch.zeros_like(slopes[0]).index_add(1, places, slopes[1])
        return self.agree(*results) and self.agree(slopes[0], summed)

    def _check_packing(self, samples: MicroBatch, alone: torch.Tensor, seq_len: int) -> None:
        packing = Packing(samples.lengths, samples.input_ids.device)
        with self.attention(), torch.enable_grad(), _embeddings(self.model) as embedded:
            packed = self._run(samples, packing, False, None).values
            later = packed[samples.lengths[0] - 1 :]
            (gradient,) = torch.autograd.grad(later.float().square().sum(), embedded[0])
        # Rounding can hide a weak leak in the logits. In the gradient, no leak means exactly zero.
        if gradient[0, : samples.lengths[0]].any():
            raise CannotPack("one sample of a packed row can see another")
        if not self.agree(packed, alone):
            raise CannotPack("a packed row does not give the logits of its samples alone")
        windows = {name: getattr(self._config, name, None) for name in _WINDOW_SETTINGS}
        self._window = packing.window
        if packing.window:
            del windows["sliding_window"]
        if any(isinstance(size, int) and 0 < size < seq_len for size in windows.values()):
            raise CannotPack("its attention window is a part of its mask")


@contextmanager
def _embeddings(model: Any) -> Iterator[list[torch.Tensor]]:
    found: list[torch.Tensor] = []

    def keep(_: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        found.append(output.detach().requires_grad_())
        return found[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep):
        yield found
