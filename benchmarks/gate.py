"""Runs the real gate on simulated scores, and prints the error rates in docs/reference/gate.md.

python -m benchmarks.gate [HISTORIES]

A record has a length and a difficulty, which all models share. A model's loss on it is that difficulty, plus
the model's true loss, plus noise. The records stay the same every night, so a model's luck lasts.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from headrace.evaluation.gate import Gate
from headrace.evaluation.paired import ScoredModel, Units
from headrace.settings.job import Check

NIGHTS = 90
SIZES = (30, 300, 3000)
MARGIN = -0.02
DECLINES = (0.00025, 0.0005, 0.001, 0.005)
"""How much worse each candidate is than the last. The first crosses the margin just before the last night."""
NOISE = 0.1
"""The standard deviation of the noise in a model's loss on a record of average length."""
POWER_TRIALS_PER_HISTORY = 10

CAREFUL = Check(metric="loss", significant=True, margin=MARGIN)
SIGNIFICANT = Check(metric="loss", significant=True)


class World:
    """A set of held-out records, and models of known quality that are scored on it."""

    def __init__(self, size: int, seed: int) -> None:
        self.random = np.random.default_rng([size, seed])
        self.tokens = np.ceil(self.random.lognormal(4, 0.6, size))
        self.difficulty = self.random.gamma(4, 0.5, size)
        self.spread = NOISE * np.sqrt(self.tokens.mean() / self.tokens)
        self.units = Units(np.arange(size), np.ones(size, np.intp), {"data": np.ones(size, bool)})
        self.standard_error = NOISE * np.sqrt(2 / size)
        """Of the difference between two models."""

    def model(self, run: str | None, true_loss: float) -> ScoredModel:
        losses = self.difficulty + true_loss + self.random.normal(0, self.spread)
        return ScoredModel(
            run, {"loss": losses * self.tokens}, {"loss": self.tokens}, np.zeros(len(losses), bool)
        )

    def gate(self, check: Check, candidate: ScoredModel, current: ScoredModel, rivals=()) -> Gate:
        return Gate([check], {"loss": "lower"}, self.units, candidate, current, "the current model", rivals)


def ends_within_margin(size: int, decline: float, seed: int) -> bool:
    """Whether the last model promoted is truly within the margin of the first, which is the best."""
    world = World(size, seed)
    current, rivals = world.model("0", 0), []
    for night in range(1, NIGHTS):
        gate = world.gate(CAREFUL, world.model(str(night), night * decline), current, rivals)
        if gate.decide().has_passed:
            current, rivals = gate.candidate, gate.find_next_rivals()
    return int(current.run) * decline <= -MARGIN


def passes(size: int, check: Check, standard_errors: float, seed: int) -> bool:
    """Whether a candidate that is truly better by so many standard errors is promoted."""
    world = World(size, seed)
    current, candidate = world.model("0", 0), world.model("1", -standard_errors * world.standard_error)
    return world.gate(check, candidate, current).decide().has_passed


def main(histories: int) -> bool:
    trials = POWER_TRIALS_PER_HISTORY * histories
    rows = [
        (
            f"Ends within the margin, if each night is {decline:g} worse",
            partial(ends_within_margin, decline=decline),
            histories,
            0.95,
        )
        for decline in DECLINES
    ]
    rows += [
        (
            "Better by three standard errors, and passes",
            partial(passes, check=CAREFUL, standard_errors=3),
            trials,
            0.8,
        ),
        ("The same, with no margin", partial(passes, check=SIGNIFICANT, standard_errors=3), trials, 0.8),
        (
            "An equal model passes, with no margin",
            partial(passes, check=SIGNIFICANT, standard_errors=0),
            trials,
            0,
        ),
    ]
    print(f"| Held-out records | {' | '.join(f'{size:,}' for size in SIZES)} |\n{'|---' * (len(SIZES) + 1)}|")
    is_met = True
    with ProcessPoolExecutor() as pool:
        for label, trial, count, target in rows:
            rates = [
                np.mean(list(pool.map(partial(_call, trial, size), range(count), chunksize=50)))
                for size in SIZES
            ]
            print(f"| {label} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)
            is_met &= min(rates) >= target
    return is_met


def _call(trial, size: int, seed: int) -> bool:
    return trial(size=size, seed=seed)


if __name__ == "__main__":
    sys.exit(0 if main(int(sys.argv[1]) if sys.argv[1:] else 1000) else "A target was missed.")
