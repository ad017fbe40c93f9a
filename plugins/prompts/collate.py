"""Builds a `RolloutBatch` with a row for each sampled reply, from the very ids that were drawn."""

from collections.abc import Sequence

import torch

from headrace.plans.plan import Row
from headrace.plugin.sampling import Draw, HasPrompts, SampledGroup
from headrace.plugins.language.rows import TokenSequence, pack_rows
from headrace.plugins.rollouts.batch import RolloutBatch
from headrace.store import Store


def collate_groups(
    local_groups: Sequence[SampledGroup],
    global_groups: Sequence[SampledGroup],
    policy_step: int,
    store: Store,
    pad_token_id: int,
) -> RolloutBatch:
    """Build the batch of this rank's groups. Those of all ranks only give the denominators."""
    replies = [
        (group.example, *each)
        for group in local_groups
        for each in zip(group.draws, group.advantages, strict=True)
    ]
    rows = []
    for example, draw, _ in replies:
        ids = torch.tensor(example.prompt_ids + draw.ids)
        images = list(map(store.local_path, example.images))
        rows.append([TokenSequence(ids, torch.arange(len(ids)) >= len(example.prompt_ids), images)])
    width = max((len(sequence.ids) for (sequence,) in rows), default=1)
    batch = pack_rows(rows or [[]], [0] * len(rows) or [-1], width, pad_token_id)
    is_target = batch["loss_weights"] != 0
    reply_ids = is_target * torch.arange(1, len(is_target) + 1)[:, None]

    def spread(values: list[float], other: float) -> torch.Tensor:
        """Give the tokens of each reply its value."""
        return torch.tensor([other, *values])[reply_ids]

    logprobs = torch.full(is_target.shape, torch.nan)
    logprobs[is_target] = torch.tensor([logprob for _, draw, _ in replies for logprob in draw.logprobs])
    draws = [draw for group in global_groups for draw in group.draws]
    return {
        **batch,  # type: ignore[typeddict-item]  # the feed adds the optional keys
        "denominator": max(sum(len(draw.ids) for draw in draws), 1),
        "advantages": spread([advantage for _, _, advantage in replies], 0.0),
        "logprobs": logprobs,
        "policy_steps": spread([policy_step] * len(replies), torch.nan),
        "rewards": spread([draw.reward or 0.0 for _, draw, _ in replies], torch.nan),
        "reply_ids": reply_ids,
        "replies": max(len(draws), 1),
        # The step's reward is that of all replies that were drawn, so it is not taken from these.
        "replies_with": {"rewards": 0, "policy_steps": len(draws)},
    }


def collate_prompts(
    local_rows: Sequence[Row], _: Sequence[Row], *, kind: HasPrompts, store: Store, pad_token_id: int
) -> RolloutBatch:
    """Build a batch with one prompt in each row, and no reply yet."""
    groups = [SampledGroup(kind.read_prompt(row), [Draw([], [])], [0.0]) for row in local_rows if row.group]
    return collate_groups(groups, [], 0, store, pad_token_id) | {
        "source": [row.source for row in local_rows if row.group] or [-1]
    }
