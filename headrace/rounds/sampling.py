"""The feed of a job with `sample`: draws replies to the plan's prompts in rounds, and rewards them.

The plan decides which prompts each step has, as it does for any other data. So the schedule, `trace`, replay
and erasure need to know nothing of sampling, and no prompt needs a lease. A round has these steps:

1. The present weights draw a group of replies for each prompt of its steps.
2. Rank 0 rewards them, and saves the round.
3. Each of its steps is trained.

After a crash, the rounds since the checkpoint are read back. So none is sampled, scored or learnt twice.
"""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from headrace.errors import Drop, JobError
from headrace.plans.batch import Batch
from headrace.plans.seeds import derive_seed
from headrace.plugin.examples import Example, Prompt
from headrace.plugin.sampling import Draw, HasPrompts, SampledGroup
from headrace.rounds.rewards import Rewarder
from headrace.rounds.server import ServerSampler
from headrace.runs.sampled import QuotedGroup, SampledRound, SampledRounds
from headrace.shards.accounting import Account
from headrace.store.paths import StorePath
from headrace.training.builder import RunBuilder
from headrace.training.feed import ManifestFeed
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_DEFAULT_MAX_NEW_TOKENS = 256
_QUOTED_GROUPS = 3
_QUOTED_REPLIES = 4
_MAX_QUOTED_CHARS = 600


class _Slot(NamedTuple):
    """One prompt of one step."""

    step: int
    seed: int
    example: Example


class SamplingFeed(ManifestFeed):
    """Yields the steps of the manifest's plan, each with sampled replies in place of its prompts."""

    def __init__(self, workspace: Workspace, builder: RunBuilder, run_folder: StorePath) -> None:
        job, manifest = workspace.job, builder.setup.manifest
        super().__init__(*builder.plan_steps(), job.execution.checkpoint_every)
        kind = workspace.create_kind(manifest, manifest.kind)
        assert isinstance(kind, HasPrompts)
        assert job.sampling
        self._workspace = workspace
        self._builder = builder
        self._ranks = builder.setup.ranks
        self._kind = kind
        self._settings = job.kinds[job.kind].settings
        self._sampling = job.sampling
        self._rounds = SampledRounds(run_folder)
        self._server = None
        if job.sampling.url and self._ranks.is_main:
            folder = workspace.store.local / "runs" / run_folder.name / "adapters"
            self._server = ServerSampler(
                job.sampling, kind.stop_ids, folder, f"headrace-{run_folder.name}-step-"
            )

    def batches(self, steps_done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        size = self._sampling.steps_per_round
        plan_steps = islice(
            self._loader.plan.steps(steps_done - steps_done % size),
            self.steps - steps_done + steps_done % size,
        )
        round_batches: dict[int, Batch] = {}
        unsaved: list[int] = []

        def save_and_forget() -> None:
            save()
            while self._ranks.is_main and len(unsaved) > bool(round_batches):
                self._rounds.forget_draws(unsaved.pop(0))

        with closing(self._server) if self._server else nullcontext():
            for prompts in super().batches(steps_done, save_and_forget):
                step = prompts["step"]
                if not round_batches:
                    slots = [
                        _Slot(
                            number,
                            derive_seed(self._workspace.job.seed, "sample", number, index),
                            self._kind.read_prompt(row),
                        )
                        for number, rows in islice(plan_steps, size)
                        for index, row in enumerate(rows)
                    ]
                    entry = self._open_round(step, slots)
                    round_batches.update(
                        (each["step"], each) for each in self._collate(entry, slots) if each["step"] >= step
                    )
                    self._builder.learner.prepare_round(round_batches.values())
                    unsaved.append(entry.number)
                yield round_batches.pop(step)
        if self._ranks.is_main and (totals := self._rounds.totals()) and not totals.account.kept:
            log.warning(
                "No reply was trained, since no group had different rewards. Give partial credit, raise "
                "`sample.temperature` or `sample.group_size`, or fine-tune on some examples first."
            )

    def _open_round(self, step: int, slots: list[_Slot]) -> SampledRound:
        """Return the round that a step falls in: as it was saved, or newly sampled. This is a collective."""
        number, is_main = step // self._sampling.steps_per_round, self._ranks.is_main
        entry = self._ranks.broadcast(self._rounds.read(number) if is_main else None)
        if entry and entry.draws is not None:
            log.info("Round %d was sampled before, and is replayed.", number + 1)
            return entry
        is_scored = self._ranks.broadcast(
            [self._rewarder.applies_to(slot.example) for slot in slots] if is_main else []
        )
        drawn = iter(
            self._draw([slot for slot, scored in zip(slots, is_scored, strict=True) if scored], step)
        )
        if is_main:
            entry = self._reward(number, step, slots, [next(drawn) if scored else [] for scored in is_scored])
            self._rounds.write(entry)
        entry = self._ranks.broadcast(entry)
        assert entry is not None
        return entry

    def _draw(self, slots: list[_Slot], step: int) -> list[list[Draw]]:
        """Return a group for each slot on rank 0. This is a collective."""
        builder, size = self._builder, self._sampling.group_size
        limit = self._workspace.job.max_new_tokens or _DEFAULT_MAX_NEW_TOKENS
        prompts = [
            Prompt(
                tuple(each.prompt_ids),
                min(limit, self._kind.seq_len - len(each.prompt_ids)),
                tuple(each.images),
            )
            for _, _, each in slots
        ]
        if self._sampling.url:
            seeds = [slot.seed for slot in slots]
            return (
                self._server.sample(prompts, seeds, step + 1, builder.learner.publish) if self._server else []
            )

        def draw_share() -> list[list[Draw]]:
            ranks = builder.replicas
            share = range(ranks.rank, len(slots), ranks.size)
            builder.learner.module.eval()
            draws = builder.learner.sample_replies(
                [prompts[index] for index in share for _ in range(size)],
                [derive_seed(slots[index].seed, number) for index in share for number in range(size)],
                self._sampling.temperature,
            )
            shares = ranks.gather_objects(
                [draws[start : start + size] for start in range(0, len(draws), size)]
            )
            return [shares[index % ranks.size][index // ranks.size] for index in range(len(slots))]

        return builder.run_on_replicas(draw_share) or []

    @cached_property
    def _rewarder(self) -> Rewarder:
        return Rewarder(self._workspace, self._kind)

    def _reward(self, number: int, step: int, slots: list[_Slot], groups: list[list[Draw]]) -> SampledRound:
        """Give the replies their rewards, and return the round with its account."""
        if not (number or any(groups)):
            raise JobError(
                f"scorers: none applies to any of the first {len(slots)} prompts. A scorer that compares "
                "needs the right answer, which `fields: {reference: KEY}` names."
            )
        pairs = [(slot.example, draw) for slot, group in zip(slots, groups, strict=True) for draw in group]
        parse = self._kind.create_parser(self._builder.setup.model, [slot.example for slot in slots])
        outcomes = self._rewarder.reward(
            [(example, parse(example, self._kind.decode(draw))) for example, draw in pairs]
        )
        dropped, notes = Counter[str](), Counter[str]()
        for (_, draw), outcome in zip(pairs, outcomes, strict=True):
            notes["replies cut off at the limit, scored and trained without a stop token"] += (
                draw.is_truncated
            )
            if isinstance(outcome, str):
                dropped[f"the scorer {outcome} raised"] += 1
            else:
                draw.reward = outcome
        for group in groups:
            advantages = self._compute_advantages(group)
            dropped.update(each.reason for _, each in advantages if isinstance(each, Drop))
            notes["groups without variance"] += len({draw.reward for draw, _ in advantages}) == 1
            notes["prompts that no scorer applies to, not sampled"] += not group
        account = Account(len(pairs), len(pairs) - dropped.total(), 0, dict(dropped), dict(+notes))
        counts = "".join(f", {count:,} {reason}" for reason, count in account.dropped.items())
        log.info(f"Round {number + 1}: {account.kept:,} of {account.read:,} replies kept{counts}.")
        quotes = [
            self._quote(slot.example, group) for slot, group in zip(slots, groups, strict=True) if group
        ]
        reward = _summarize([draw for _, draw in pairs]).get("reward")
        return SampledRound(number, step + 1, account, reward, quotes[:_QUOTED_GROUPS], groups)

    def _compute_advantages(self, group: list[Draw]) -> list[tuple[Draw, float | Drop]]:
        scored = [draw for draw in group if draw.reward is not None]
        advantages = self._kind.compute_advantages(self._settings, [draw.reward or 0.0 for draw in scored])
        return list(zip(scored, advantages, strict=True))

    def _quote(self, example: Example, group: list[Draw]) -> QuotedGroup:
        prompt = self._kind.build_record(example)["messages"][-1]["content"]
        replies = [
            (self._kind.decode(draw).text[:_MAX_QUOTED_CHARS], draw.reward)
            for draw in group[:_QUOTED_REPLIES]
        ]
        return QuotedGroup(prompt[-_MAX_QUOTED_CHARS:], replies)

    def _collate(self, entry: SampledRound, slots: list[_Slot]) -> Iterator[Batch]:
        """Yield this rank's batch for each step of a round. A group stays on one rank, with its prompt."""
        assert entry.draws is not None
        for step in dict.fromkeys(slot.step for slot in slots):
            own = [
                (slot.example, group)
                for slot, group in zip(slots, entry.draws, strict=True)
                if slot.step == step
            ]
            groups = []
            for example, group in own:
                kept = [
                    (draw, each)
                    for draw, each in self._compute_advantages(group)
                    if not isinstance(each, Drop)
                ]
                if kept:
                    groups.append(
                        SampledGroup(example, [draw for draw, _ in kept], [each for _, each in kept])
                    )
            local_groups = groups[self._ranks.rank :: self._ranks.size]
            yield {
                **self._kind.collate_sampled(local_groups, groups, entry.policy_step),
                "step": step,
                "temperature": self._sampling.temperature,
                "sampled": _summarize([draw for _, group in own for draw in group]),
            }


def _summarize(draws: list[Draw]) -> dict[str, Any]:
    """Return the mean reward and length of some replies, and the share that was cut off."""
    columns: dict[str, list[float]] = {
        "reward": [draw.reward for draw in draws if draw.reward is not None],
        "length": [len(draw.ids) for draw in draws],
        "truncated": [draw.is_truncated for draw in draws],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
