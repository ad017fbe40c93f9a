"""The rounds of a run that samples its own replies. Each is saved before training, to be replayed."""

import math

import msgspec
from msgspec import Struct, structs

from headrace.plugin.sampling import Draw
from headrace.runs.journal import RoundTotals
from headrace.shards.accounting import Account, sum_accounts
from headrace.store.paths import StorePath, sorted_glob, write_file
from headrace.store.versions import Versioned, read_versioned

_CURE = "Remove it. The run can do without."


class QuotedGroup(Struct):
    """A prompt's last turn, and some of its replies with their rewards, for the report."""

    prompt: str
    replies: list[tuple[str, float | None]]


class SampledRound(Versioned):
    """What is kept of the replies that were drawn for some consecutive steps."""

    number: int
    """Counted from 0. Log messages count from 1."""
    account: Account
    """It counts replies. Those that are kept are trained."""
    reward: float | None
    """The mean of those that have one."""
    quotes: list[QuotedGroup]


class Draws(Versioned):
    """All replies of a round, which are kept until a checkpoint or the model holds it."""

    policy_step: int
    """The step before which they were drawn, counted from 1."""
    groups: list[list[Draw]]
    """One for each prompt of the round's steps, in the plan's order."""


class SampledRounds:
    """The files in a run's `samples` folder. Every write is durable."""

    def __init__(self, run_folder: StorePath) -> None:
        self._folder = run_folder / "samples"

    def write(self, entry: SampledRound, draws: Draws | None) -> None:
        """Save a round. Its draws go last, so a round that can be replayed has been counted."""
        write_file(self._folder / f"{entry.number:08d}.json", msgspec.json.encode(entry), durable=True)
        if draws:
            write_file(self._draws_path(entry.number), msgspec.json.encode(draws), durable=True)

    def read_all(self) -> list[SampledRound]:
        return [
            read_versioned(path, SampledRound, cure=_CURE)
            for path in sorted_glob(self._folder, "[0-9]*.json")
        ]

    def read_draws(self, number: int) -> Draws | None:
        path = self._draws_path(number)
        return read_versioned(path, Draws, cure=_CURE) if path.exists() else None

    def forget_draws(self, before: float = math.inf) -> None:
        """Delete the draws of the rounds below this number."""
        for path in sorted_glob(self._folder, "draws/[0-9]*.json"):
            if int(path.stem) < before:
                path.unlink(missing_ok=True)

    def forget_texts(self) -> None:
        """Keep only the counts of all rounds."""
        self.forget_draws()
        for entry in self.read_all():
            self.write(structs.replace(entry, quotes=[]), None)

    def totals(self) -> RoundTotals | None:
        """Add up the rounds, or return None for a run that has sampled none."""
        accounts = [entry.account for entry in self.read_all()]
        return RoundTotals(len(accounts), sum_accounts(accounts)) if accounts else None

    def _draws_path(self, number: int) -> StorePath:
        return self._folder / "draws" / f"{number:08d}.json"
