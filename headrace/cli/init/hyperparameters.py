"""The rules by which `headrace init` chooses the keys under `train`. Each choice comes with its reason."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from headrace.cli.init.hardware import Machine
from headrace.models.memory import GIB, MemoryPlan
from headrace.plugin import Guess
from headrace.settings.job import Lora

_WANTED_STEPS = 100
_MIN_SAMPLES_PER_STEP = 4
_SMALL_DATA = 5_000, 1_000_000
_MEDIUM_DATA = 50_000, 10_000_000
"""The most samples and trained tokens that count as that size."""
_REFERENCE_PARAMETERS = 135e6
_LR_EXPONENT = 0.7
"""Takes 3e-4 at the reference size to about 2e-5 at 7B parameters, the customary rate there."""
_MIN_LR = 1e-5


class Choice(NamedTuple):
    """The value of a key under `train`, and a sentence that says why."""

    key: str
    value: Any
    reason: str


@dataclass(frozen=True)
class DataSize:
    """The size of a job's training split."""

    samples: int
    trained_tokens: int
    is_complete: bool
    """False if only the first parts of a source were counted. Those alone are some 8 million tokens."""

    @property
    def size_class(self) -> int:
        """0 for small data, 1 for medium and 2 for large."""
        limits = _SMALL_DATA, _MEDIUM_DATA
        if not self.is_complete:
            return len(limits)
        return sum(self.samples > samples or self.trained_tokens > tokens for samples, tokens in limits)


def choose_epochs(data: DataSize, guess: Guess) -> Choice:
    epochs, verdict = (
        (guess.epochs, "little data, which a model needs to see several times"),
        (min(guess.epochs, 2), "a fair amount, of which a third pass would teach little"),
        (1, "enough to learn from in one pass"),
    )[data.size_class]
    if guess.epochs == 1:
        verdict = "made without labels, and a second pass would only repeat them"
    return Choice(
        "epochs", epochs, f"{'' if data.is_complete else 'Over '}{data.samples:,} samples are {verdict}."
    )


def choose_samples_per_step(data: DataSize, guess: Guess) -> int:
    """Return the kind's number, doubled for each larger size of data, or fewer if that leaves few steps."""
    affordable = data.samples * choose_epochs(data, guess).value // _WANTED_STEPS
    return int(max(min(guess.samples_per_step << data.size_class, affordable), _MIN_SAMPLES_PER_STEP))


def choose_method(plan: MemoryPlan, machine: Machine, guess: Guess) -> list[Choice]:
    """Choose between training all weights, LoRA and QLoRA, and for the first the learning rate."""
    total = plan.workload.shape.weights
    parameters = f"{total / 1e9:.1f}B" if total >= 1e9 else f"{total / 1e6:.3g}M"
    memory = (
        f"Training all {parameters} parameters needs about {plan.peak_bytes / GIB:.1f} GiB, "
        f"and the {machine.name} has {machine.memory / GIB:.0f} GiB."
    )

    def fits(**changes: object) -> bool:
        return replace(plan, training=plan.training.model_copy(update=changes)).fits

    if not plan.fits and plan.workload.takes_lora:
        choices = [Choice("lora", {}, f"{memory} LoRA has its own default for `lr`.")]
        if not fits(lora=Lora()):
            reason = "The frozen weights are too large as well. This needs Headrace's `quantize` extra."
            if not fits(lora=Lora(), quantize="nf4"):
                reason += " Even so the run may not fit: see `headrace plan`."
            choices.append(Choice("quantize", "nf4", reason))
        return choices
    choices = [Choice("lora", None, memory)]
    if guess.lr:
        scale = min((_REFERENCE_PARAMETERS / total) ** _LR_EXPONENT, 1)
        lr = float(f"{max(guess.lr * scale, _MIN_LR):.0e}")
        reason = f"It suits {parameters} parameters and this kind of data. `headrace sweep` compares others."
        choices.append(Choice("lr", lr, reason))
    return choices
