"""The rounds of a run that samples its own replies. Each is saved before training, to be replayed."""

import msgspec
from msgspec import Struct, structs

from headrace.plugin.sampling import Draw
from headrace.runs.journal import RoundTotals
from headrace.shards.accounting import Account, sum_accounts
from headrace.store.paths import StorePath, sorted_glob, write_file
from headrace.store.versions import Versioned, read_versioned

_CURE = "Remove it, and the round is sampled again."


class QuotedGroup(Struct):
    """A prompt's last turn, and some of its replies with their rewards, for the report."""

    prompt: str
    replies: list[tuple[str, float | None]]


class SampledRound(Versioned):
    """The replies that were drawn for some consecutive steps."""

    number: int
    """Counted from 0. Log messages count from 1."""
    policy_step: int
    """The first step that they were drawn for, counted from 1."""
    account: Account
    """It counts replies. Those that are kept are trained."""
    reward: float | None
    """The mean of those that have one."""
    quotes: list[QuotedGroup]
    draws: list[list[Draw]] | None
    """For each prompt of its steps, in the plan's order. None once a checkpoint holds the whole round."""


class SampledRounds:
    """The files in a run's `samples` folder, one for each round. Every write is durable."""

    def __init__(self, run_folder: StorePath) -> None:
        self._folder = run_folder / "samples"

    def read(self, number: int) -> SampledRound | None:
        path = self._path(number)
        return read_versioned(path, SampledRound, cure=_CURE) if path.exists() else None

    def read_all(self) -> list[SampledRound]:
        return [
            read_versioned(path, SampledRound, cure=_CURE)
            for path in sorted_glob(self._folder, "[0-9]*.json")
        ]

    def write(self, entry: SampledRound) -> None:
        write_file(self._path(entry.number), msgspec.json.encode(entry), durable=True)

    def forget_draws(self, number: int) -> None:
        """Keep only a round's counts and quotes."""
        if (entry := self.read(number)) and entry.draws is not None:
            self.write(structs.replace(entry, draws=None))

    def forget_texts(self) -> None:
        """Keep only the counts of all rounds."""
        for entry in self.read_all():
            self.write(structs.replace(entry, quotes=[], draws=None))

    def totals(self) -> RoundTotals | None:
        """Add up the rounds, or return None for a run that has sampled none."""
        accounts = [entry.account for entry in self.read_all()]
        return RoundTotals(len(accounts), sum_accounts(accounts)) if accounts else None

    def _path(self, number: int) -> StorePath:
        return self._folder / f"{number:08d}.json"
