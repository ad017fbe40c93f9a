"""The feed of a job with `sample`: draws replies to the plan's prompts in rounds, and rewards them.

The plan decides which prompts each step has, as it does for any other data. So the schedule, `trace`, replay
and erasure need to know nothing of sampling, and no prompt needs a lease. A round has these steps:

1. The present weights draw a group of replies for each prompt of its steps.
2. Rank 0 rewards them, and saves the round.
3. Each of its steps is trained.

After a crash, the rounds since the checkpoint are read back. So none is sampled, scored or learnt twice.
"""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from headrace.errors import JobError
from headrace.plans.batch import Batch
from headrace.plans.seeds import derive_seed
from headrace.plugin.examples import Example, Prompt
from headrace.plugin.sampling import HasPrompts
from headrace.rounds.groups import Group, GroupRater, summarize_groups
from headrace.rounds.samplers import LocalSampler, Sampler
from headrace.rounds.server import ServerSampler
from headrace.runs.sampled import Draws, SampledRound, SampledRounds
from headrace.store.paths import StorePath
from headrace.training.builder import RunBuilder
from headrace.training.feed import ManifestFeed
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class _Slot(NamedTuple):
    """One prompt of one step."""

    step: int
    seed: int
    example: Example


class SamplingFeed(ManifestFeed):
    """Yields the steps of the manifest's plan, each with sampled replies in place of its prompts."""

    def __init__(self, workspace: Workspace, builder: RunBuilder, run_folder: StorePath) -> None:
        job, setup = workspace.job, builder.setup
        super().__init__(*builder.plan_steps(), job.execution.checkpoint_every)
        kind = workspace.create_kind(setup.manifest, setup.manifest.kind)
        assert isinstance(kind, HasPrompts)
        assert job.sampling
        self._job = job
        self._builder = builder
        self._ranks = setup.ranks
        self._kind = kind
        self._sampling = job.sampling
        self._rounds = SampledRounds(run_folder)
        self._rater = GroupRater(workspace, kind, setup.model)
        self._sampler: Sampler = LocalSampler(job.sampling, builder)
        if job.sampling.url:
            self._sampler = ServerSampler(job.sampling, builder, kind.stop_ids, run_folder.name)

    def batches(self, steps_done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        size = self._sampling.steps_per_round
        rounds = self._iter_slots(steps_done - steps_done % size)
        pending: list[Batch] = []
        step = steps_done

        def save_and_forget() -> None:
            save()
            if self._ranks.is_main:
                self._rounds.forget_draws(before=(step + 1) // size)

        with closing(self._sampler):
            for prompts in super().batches(steps_done, save_and_forget):
                step = prompts["step"]
                if not pending:
                    slots = next(rounds)
                    pending = list(self._collate(slots, self._open_round(step, slots)))[step % size :]
                    self._builder.learner.prepare_round(pending)
                yield pending.pop(0)
        if error := self._ranks.broadcast(self._check_run() if self._ranks.is_main else None):
            raise error

    def _iter_slots(self, first_step: int) -> Iterator[list[_Slot]]:
        """Yield the prompts of all ranks for each round, from the one that begins with this step."""
        steps = islice(self._loader.plan.steps(first_step), self.steps - first_step)
        while own := list(islice(steps, self._sampling.steps_per_round)):
            yield [
                _Slot(step, derive_seed(self._job.seed, "sample", step, index), self._kind.read_prompt(row))
                for step, rows in own
                for index, row in enumerate(rows)
            ]

    def _open_round(self, step: int, slots: list[_Slot]) -> Draws:
        """Return the replies of a step's round: as they were saved, or newly drawn. This is a collective."""
        number, ranks = step // self._sampling.steps_per_round, self._ranks
        draws = ranks.broadcast(self._rounds.read_draws(number) if ranks.is_main else None)
        if draws:
            log.info("Round %d was sampled before, and is replayed.", number + 1)
            return draws
        is_scored = ranks.broadcast(
            [self._rater.rewarder.applies_to(slot.example) for slot in slots] if ranks.is_main else []
        )
        scored = [slot for slot, applies in zip(slots, is_scored, strict=True) if applies]
        drawn = iter(
            self._sampler.sample(list(map(self._to_prompt, scored)), [each.seed for each in scored], step + 1)
        )
        draws = Draws(
            step + 1, [next(drawn) if applies else [] for applies in is_scored] if ranks.is_main else []
        )
        if ranks.is_main:
            groups = [Group(slot.example, each) for slot, each in zip(slots, draws.groups, strict=True)]
            account = self._rater.reward(groups)
            log.info(account.describe_round(number, "replies"))
            reward = summarize_groups(groups).get("reward")
            # A round without any reward is tried again, since what failed may have been mended.
            entry = SampledRound(number, account, reward, self._rater.quote(groups))
            self._rounds.write(entry, None if reward is None else draws)
        return ranks.broadcast(draws)

    def _to_prompt(self, slot: _Slot) -> Prompt:
        ids, limit = slot.example.prompt_ids, self._job.max_new_tokens or self._kind.seq_len
        return Prompt(tuple(ids), min(limit, self._kind.seq_len - len(ids)), tuple(slot.example.images))

    def _collate(self, slots: list[_Slot], draws: Draws) -> Iterator[Batch]:
        """Yield this rank's batch for each step of a round. A group stays on one rank, with its prompt."""
        by_step: dict[int, list[Group]] = {}
        for slot, group in zip(slots, draws.groups, strict=True):
            by_step.setdefault(slot.step, []).append(Group(slot.example, group))
        for step, groups in by_step.items():
            trained = self._rater.select_trained(groups)
            yield {
                **self._kind.collate_sampled(
                    trained[self._ranks.rank :: self._ranks.size], trained, draws.policy_step
                ),
                "step": step,
                "temperature": self._sampling.temperature,
                "sampled": summarize_groups(groups),
            }

    def _check_run(self) -> JobError | None:
        """Return the error of a run in which no reply has had a reward. Warn if none was trained."""
        rounds = self._rounds.read_all()
        if not any(entry.account.read for entry in rounds):
            return JobError(
                "scorers: none applies to any prompt. A scorer that compares needs the right answer, which "
                "`fields: {reference: KEY}` names."
            )
        if all(entry.reward is None for entry in rounds):
            return JobError("scorers: they have failed on every reply. The first warning above says why.")
        if not any(entry.account.kept for entry in rounds):
            log.warning(
                "No reply was trained, since no group had different rewards. Give partial credit, raise "
                "`sample.temperature` or `sample.group_size`, or fine-tune on some examples first."
            )
        return None
