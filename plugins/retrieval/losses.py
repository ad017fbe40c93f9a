"""The contrastive losses, computed from the embeddings of a whole step.

In the formulas, q is a query, p its positive, and T the `temperature`. For a set C of candidates,

    CE(q, p, C, T) = -log(exp(q·p / T) / sum over c in C of exp(q·c / T))

P(q) is the set of passages that the batch's `allowed` marks for q: its group and the in-batch negatives.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from headrace.plugins.retrieval.collate import RetrievalBatch
from headrace.plugins.retrieval.settings import ContrastiveSettings

_ANSWER_TEMPERATURE = 0.05
_ANSWER_TO_PASSAGE_WEIGHT = 0.25


def compute_losses(
    embeddings: Tensor, norms: Tensor, batch: RetrievalBatch, settings: ContrastiveSettings
) -> dict[str, Tensor]:
    """Return the scalar terms whose sum is the loss, by the names under which they are logged.

    `embeddings` is `[texts, dim]` for the texts of all ranks, and `norms` is `[texts]`, with their L2 norms
    before normalization. Each term is a sum over the queries that it applies to, divided by the number of
    all queries. With a for a query's answer, and A(q) for its `allowed_answers`:

        info_nce           CE(q, p, P(q), T), from van den Oord et al., 2018
        kl_div             see `distill_group`; added to info_nce for a query with teacher scores
        m3                 see `_m3`; replaces info_nce for a query with teacher scores
        query_to_answer    CE(q, a, A(q), 0.05)
        answer_to_passage  0.25 * CE(a, p, P(q), T)
        answer_norm        settings.answer_norm * (norm(a) - 1)^2

    `info_nce` is always present. Any other term is left out if it applies to no query.
    """
    queries = embeddings[batch["queries"]]
    passages = embeddings[batch["passages"]]
    groups = batch["groups"]
    logits = _compute_logits(queries, passages, batch["allowed"], settings.temperature)
    info_nce = cross_entropy(logits, groups[:, 0], reduction="none")

    terms: dict[str, Tensor] = {}
    has_teacher = batch["teacher"][:, 0].isfinite()
    if settings.distill and has_teacher.any():
        # Distillation leaves out padding, passages without a score, and those that the guide has masked.
        members = groups.clamp(min=0)
        is_member = batch["teacher"].isfinite() & batch["allowed"].gather(1, members)
        teacher = batch["teacher"].masked_fill(~is_member, -math.inf)[has_teacher]
        if settings.distill == "kl_div":
            terms["kl_div"] = distill_group(logits[has_teacher], members[has_teacher], teacher).sum()
        else:
            terms["m3"] = _m3(logits[has_teacher], members[has_teacher], teacher, settings).sum()
    terms["info_nce"] = info_nce[~has_teacher].sum() if settings.distill == "m3" else info_nce.sum()

    has_answer = batch["own_answer"] >= 0
    if has_answer.any():
        answers = embeddings[batch["answers"]]
        targets = batch["own_answer"][has_answer]
        answer_logits = _compute_logits(
            queries[has_answer], answers, batch["allowed_answers"][has_answer], _ANSWER_TEMPERATURE
        )
        terms["query_to_answer"] = cross_entropy(answer_logits, targets, reduction="sum")
        passage_logits = _compute_logits(
            answers[targets], passages, batch["allowed"][has_answer], settings.temperature
        )
        terms["answer_to_passage"] = _ANSWER_TO_PASSAGE_WEIGHT * cross_entropy(
            passage_logits, groups[has_answer, 0], reduction="sum"
        )
        if settings.answer_norm:
            answer_norms = norms[batch["answers"][targets]]
            terms["answer_norm"] = settings.answer_norm * (answer_norms - 1).square().sum()
    return {name: total / batch["denominator"] for name, total in terms.items()}


def _compute_logits(queries: Tensor, candidates: Tensor, allowed: Tensor, temperature: float) -> Tensor:
    """Return q·c / T as `[queries, candidates]`, with -inf where `allowed` is false."""
    return (queries @ candidates.T / temperature).masked_fill(~allowed, -math.inf)


def distill_group(logits: Tensor, groups: Tensor, teacher: Tensor) -> Tensor:
    """Return each query's distillation loss over its group, as `[queries]`.

        loss = -sum over members k of softmax(teacher)[k] * log softmax(student)[k]

    Both softmaxes are over the group only. This cross-entropy exceeds KL(teacher || student) by the
    teacher's entropy, so it has the same gradient. `logits` is `[queries, passages]`. `groups` and `teacher`
    are `[queries, group size]`, with a teacher score of -inf for an entry that is not a member.
    """
    is_absent = teacher.isinf()
    student_logprobs = logits.gather(1, groups).masked_fill(is_absent, -math.inf).log_softmax(1)
    student_logprobs = student_logprobs.masked_fill(is_absent, 0)  # 0 * -inf would be NaN
    return -(teacher.softmax(1) * student_logprobs).sum(1)


def _m3(logits: Tensor, groups: Tensor, teacher: Tensor, settings: ContrastiveSettings) -> Tensor:
    """Return each query's listwise distillation loss, after FlagEmbedding's `m3_kd_loss`, as `[queries]`.

    The members m[0], m[1], ... are the positive, and then the negatives by falling teacher score. Each is
    the target in turn, against the later members and the query's other negatives:

        loss = sum over k of w[k] * CE(q, m[k], P(q) without m[0] to m[k-1], T)

    w is the softmax of the teacher's scores, or uniform with `m3_weights: equal`. With `m3_soften`, a
    positive's score s first becomes 0.8 s + 0.2 b if it is at least the best negative's score b. The
    arguments are shaped as for `distill_group`.
    """
    positive_scores = teacher[:, :1]
    negative_scores, order = teacher[:, 1:].sort(dim=1, descending=True, stable=True)
    groups = torch.cat([groups[:, :1], groups[:, 1:].gather(1, order)], 1)
    if settings.m3_soften and negative_scores.shape[1]:
        best = negative_scores[:, :1]
        needs_softening = (positive_scores >= best) & best.isfinite()
        positive_scores = torch.where(needs_softening, 0.8 * positive_scores + 0.2 * best, positive_scores)
    teacher = torch.cat([positive_scores, negative_scores], 1)
    is_member = teacher.isfinite()
    weights = (
        teacher.softmax(1) if settings.m3_weights == "teacher" else is_member / is_member.sum(1, keepdim=True)
    )

    total = logits.new_zeros(len(logits))
    for k in range(groups.shape[1]):
        rows = is_member[:, k].nonzero()[:, 0]
        is_earlier = torch.zeros_like(logits[rows], dtype=torch.bool).scatter(1, groups[rows, :k], True)
        losses = cross_entropy(
            logits[rows].masked_fill(is_earlier, -math.inf), groups[rows, k], reduction="none"
        )
        total = total.index_add(0, rows, weights[rows, k] * losses)
    return total
