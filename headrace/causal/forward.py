"""The forward pass, with logits only where there is a target."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from headrace.causal.attention import CannotPack, Packing, packed_attention
from headrace.causal.samples import Samples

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
        self.packs = self.plain_head = False
        was_training = model.training
        model.eval()
        try:
            self._probe(seq_len)
        finally:
            model.train(was_training)

    def attention(self, samples: Samples | None = None) -> AbstractContextManager[None]:
        """Holds the forward and the backward pass."""
        return packed_attention(self.model) if self._packed(samples) else nullcontext()

    def split(self, samples: Samples) -> list[Samples]:
        return [samples] if self._packed(samples) else list(samples.apart())

    def __call__(self, samples: Samples, *, states: bool = False, through: Any = None) -> Output:
        """`states` needs `plain_head`. `through` is a wrapper of the model to call, such as DDP's."""
        return self._run(samples, Packing(samples.lengths, samples.input_ids.device), states, through)

    def _packed(self, samples: Samples | None) -> bool:
        """Models place and mask an image's tokens in their own ways, so a sample with one runs alone."""
        return self.packs and not (samples and any(samples.images))

    def _run(self, samples: Samples, packing: Packing, states: bool, through: Any) -> Output:
        options: dict[str, Any] = {"use_cache": False, **samples.inputs}
        if self._packed(samples):
            options |= {"position_ids": samples.position_ids[None], "packing": packing}
        if self._router_weight and self.model.training:
            options["output_router_logits"] = True
        seen: list[torch.Tensor] = []

        def only_targets(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
            seen.append(inputs[0][:, samples.targets - 1])
            return seen[0][:, :1] if states else seen[0]

        with self.head.register_forward_pre_hook(only_targets):
            result = (through or self.model)(input_ids=samples.input_ids[None], **options)
        logits = result.logits[0] if seen else result.logits[0, samples.targets - 1]
        balance = getattr(result, "aux_loss", None)
        router_loss = self._router_weight * balance if isinstance(balance, torch.Tensor) else None
        return Output(seen[0][0] if states and seen else logits, router_loss)

    def _probe(self, seq_len: int) -> None:
        device = self.model.device
        lengths = [min(size, seq_len) for size in (7, 12, 5)]
        count = self.model.get_input_embeddings().weight.shape[0]
        ids = torch.randint(count, (sum(lengths),), generator=torch.Generator().manual_seed(0)).to(device)
        samples = Samples(ids, torch.cat([torch.arange(size) > 0 for size in lengths]).to(device), lengths)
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

    def _check_packing(self, samples: Samples, alone: torch.Tensor, seq_len: int) -> None:
        packing = Packing(samples.lengths, samples.input_ids.device)
        with self.attention(), torch.enable_grad(), _embeddings(self.model) as embedded:
            packed = self._run(samples, packing, False, None).values
            later = packed[samples.lengths[0] - 1 :]
            (gradient,) = torch.autograd.grad(later.float().square().sum(), embedded[0])
        # Rounding can hide a weak leak in the logits. In the gradient, no leak means exactly zero.
        if gradient[0, : samples.lengths[0]].any():
            raise CannotPack("one sample of a packed row can see another")
        coarse = packed.dtype != torch.float32 or torch.is_autocast_enabled(packed.device.type)
        if (packed.float() - alone).norm() > (5e-2 if coarse else 1e-3) * alone.float().norm():
            raise CannotPack("a packed row does not give the logits of its samples alone")
        windows = {name: getattr(self._config, name, None) for name in _WINDOW_SETTINGS}
        if packing.saw_window:
            del windows["sliding_window"]
        if any(isinstance(size, int) and 0 < size < seq_len for size in windows.values()):
            raise CannotPack("its attention window is a part of its mask")


@contextmanager
def _embeddings(model: Any) -> Iterator[list[torch.Tensor]]:
    found: list[torch.Tensor] = []

    def keep(_: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        found.append(output.detach().requires_grad_())
        return found[0].clone()

    with model.get_input_embeddings().register_forward_hook(keep):
        yield found
