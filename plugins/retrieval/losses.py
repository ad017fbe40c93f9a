"""The contrastive losses, over the vectors of a whole step. Each is a mean over the queries."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from headrace.plans.batch import Batch
from headrace.plugins.retrieval.settings import ContrastiveSettings

_ANSWER_TEMPERATURE = 0.05
_ANSWER_TO_PASSAGE = 0.25


def losses(vectors: Tensor, norms: Tensor, batch: Batch, settings: ContrastiveSettings) -> dict[str, Tensor]:
    """The terms whose sum is the loss. `norms` are those that the vectors had before any normalising."""
    queries, passages = vectors[batch["queries"]], vectors[batch["passages"]]
    groups, teacher = batch["groups"], batch["teacher"]
    scores = _scores(queries, passages, batch["allowed"], settings.temperature)
    each = cross_entropy(scores, groups[:, 0], reduction="none")

    terms = {}
    taught = teacher[:, 0].isfinite() & bool(settings.distill)
    if taught.any():
        # What has no score, or the guide has masked, is no member of its group here.
        present = (teacher.isfinite() & batch["allowed"].gather(1, groups.clamp(min=0)))[taught]
        given = teacher[taught].masked_fill(~present, -math.inf)
        distill = _kl_div if settings.distill == "kl_div" else _m3
        terms[str(settings.distill)] = distill(
            scores[taught], groups[taught].clamp(min=0), given, settings
        ).sum()
    terms["info_nce"] = each[~taught].sum() if settings.distill == "m3" else each.sum()

    answered = batch["own_answer"] >= 0
    if answered.any():
        answers, own = vectors[batch["answers"]], batch["own_answer"][answered]
        to_answers = _scores(
            queries[answered], answers, batch["allowed_answers"][answered], _ANSWER_TEMPERATURE
        )
        terms["query_to_answer"] = cross_entropy(to_answers, own, reduction="sum")
        to_passages = _scores(answers[own], passages, batch["allowed"][answered], settings.temperature)
        terms["answer_to_passage"] = _ANSWER_TO_PASSAGE * cross_entropy(
            to_passages, groups[answered, 0], reduction="sum"
        )
        if settings.answer_norm:
            terms["answer_norm"] = settings.answer_norm * (norms[batch["answers"][own]] - 1).square().sum()
    return {name: total / batch["denominator"] for name, total in terms.items()}


def _scores(queries: Tensor, candidates: Tensor, allowed: Tensor, temperature: float) -> Tensor:
    return (queries @ candidates.T / temperature).masked_fill(~allowed, -math.inf)


def _kl_div(scores: Tensor, groups: Tensor, teacher: Tensor, settings: ContrastiveSettings) -> Tensor:
    absent = teacher.isinf()
    student = scores.gather(1, groups).masked_fill(absent, -math.inf).log_softmax(1).masked_fill(absent, 0)
    return -(teacher.softmax(1) * student).sum(1)


def _m3(scores: Tensor, groups: Tensor, teacher: Tensor, settings: ContrastiveSettings) -> Tensor:
    """Each member of a group is the target in turn, against all that the teacher ranks below it."""
    negatives, order = teacher[:, 1:].sort(dim=1, descending=True, stable=True)
    groups, positive = torch.cat([groups[:, :1], groups[:, 1:].gather(1, order)], 1), teacher[:, :1]
    if settings.m3_soften and negatives.shape[1]:
        best = negatives[:, :1]
        positive = torch.where((positive >= best) & best.isfinite(), 0.8 * positive + 0.2 * best, positive)
    teacher = torch.cat([positive, negatives], 1)
    present = teacher.isfinite()
    weights = (
        teacher.softmax(1) if settings.m3_weights == "teacher" else present / present.sum(1, keepdim=True)
    )

    total = scores.new_zeros(len(scores))
    for place in range(groups.shape[1]):
        rows = present[:, place].nonzero()[:, 0]
        earlier = torch.zeros_like(scores[rows], dtype=torch.bool).scatter(1, groups[rows, :place], True)
        each = cross_entropy(
            scores[rows].masked_fill(earlier, -math.inf), groups[rows, place], reduction="none"
        )
        total = total.index_add(0, rows, weights[rows, place] * each)
    return total
