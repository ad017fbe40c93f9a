"""Each loss and its gradient, against plain loops over texts that are encoded one at a time."""

import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from headrace.parallel.ranks import Ranks
from headrace.plans.seeds import derive_seed
from headrace.plugins.retrieval.losses import compute_losses
from headrace.training.optimizer import accumulate_gradients
from tests import tiny
from tests.plugins.retrieval.data import groups, pairs
from tests.plugins.retrieval.ranks import gradient
from tests.torchrun import torchrun
from tests.training.ranks import make_builder

TEMPERATURE = 0.1
SCORES = [([2.0], [0.5, 1.0]), ([0.0], [1.5, -1.0]), ([1.0], [0.2, 0.1]), ([3.0], [2.0, 2.5])]
SCORED = [r | {"pos_scores": p, "neg_scores": n} for r, (p, n) in zip(pairs(4, 2), SCORES, strict=True)]
ANSWERED = [
    r | {"answer": f"maybe {n}", "neg_answer": [f"never {n}"][: n % 2]} for n, r in enumerate(pairs(4, 2))
]
ANSWERED[3] = pairs(4, 2)[3]


def start(search, records, keys=None, **train):
    train = {"rows_per_step": 4, "temperature": TEMPERATURE, "device": "cpu"} | train
    search.job(records, group_size=3, train=train, **keys or {})
    builder = make_builder(search.file, search.store, search.manifest())
    return builder.learner, next(iter(builder.loader("train")))


def step(learner, batch):
    return accumulate_gradients(learner, batch, 0, Ranks())["loss"], gradient(learner.module)


def assert_same(actual, loss, module):
    loss.backward()
    expected = gradient(module)
    assert actual[0] == pytest.approx(loss.item(), rel=1e-4)
    assert (actual[1] - expected).norm() < 1e-3 * expected.norm()


class Reference:
    def __init__(self, folder):
        self.model = SentenceTransformer(str(folder), device="cpu").eval()

    def raw(self, text):
        return self.model(self.model.preprocess([text]))["sentence_embedding"][0]

    def logprob(self, query, target, among, temperature=TEMPERATURE):
        scores = torch.stack([torch.cosine_similarity(self.raw(query), self.raw(text), 0) for text in among])
        return (scores / temperature).log_softmax(0)[among.index(target)]


def all_passages(records):
    return [text for record in records for text in record["pos"] + record["neg"]]


@pytest.mark.parametrize("own_only", [False, True])
def test_info_nce(search, own_only):
    records, reference = pairs(4, 2), Reference(search.model)
    actual = step(*start(search, records, {"no_in_batch_neg": own_only}))
    each = [
        reference.logprob(r["query"], r["pos"][0], all_passages([r] if own_only else records))
        for r in records
    ]
    assert_same(actual, -sum(each) / 4, reference.model)


def test_info_nce_is_that_of_sentence_transformers(search):
    learner, batch = start(search, pairs(4, 2))
    model = Reference(search.model).model
    columns = zip(*([query, *passages] for query, passages in groups(batch).items()), strict=True)
    loss = MultipleNegativesRankingLoss(model, 1 / TEMPERATURE)(
        [model.preprocess(list(c)) for c in columns], None
    )
    assert_same(step(learner, batch), loss, model)


def test_kl_div(search):
    reference, total = Reference(search.model), 0
    for record in SCORED:
        total -= reference.logprob(record["query"], record["pos"][0], all_passages(SCORED))
        teacher = torch.tensor(record["pos_scores"] + record["neg_scores"]).softmax(0)
        for text, probability in zip(all_passages([record]), teacher, strict=True):
            total -= probability * reference.logprob(record["query"], text, all_passages([record]))
    assert_same(step(*start(search, SCORED, distill="kl_div")), total / 4, reference.model)


@pytest.mark.parametrize(("weights", "soften"), [("teacher", False), ("teacher", True), ("equal", False)])
def test_m3(search, weights, soften):
    reference, total = Reference(search.model), 0
    for record in SCORED:
        (positive,), best = record["pos_scores"], max(record["neg_scores"])
        positive = 0.8 * positive + 0.2 * best if soften and positive >= best else positive
        ranked = [
            (positive, record["pos"][0]),
            *sorted(zip(record["neg_scores"], record["neg"], strict=True), reverse=True),
        ]
        target_weights = torch.tensor(
            [score if weights == "teacher" else 0.0 for score, _ in ranked]
        ).softmax(0)
        left = all_passages(SCORED)
        for (_, text), weight in zip(ranked, target_weights, strict=True):
            total -= weight * reference.logprob(record["query"], text, left)
            left.remove(text)
    actual = step(*start(search, SCORED, distill="m3", m3_weights=weights, m3_soften=soften))
    assert_same(actual, total / 4, reference.model)


def test_the_answer_terms(search):
    reference, total = Reference(search.model), 0
    answers = [text for record in ANSWERED[:3] for text in (record["answer"], *record["neg_answer"])]
    for record in ANSWERED:
        total -= reference.logprob(record["query"], record["pos"][0], all_passages(ANSWERED))
        if answer := record.get("answer"):
            total -= reference.logprob(record["query"], answer, answers, 0.05)
            total -= 0.25 * reference.logprob(answer, record["pos"][0], all_passages(ANSWERED))
            total += 0.5 * (reference.raw(answer).norm() - 1) ** 2
    assert_same(step(*start(search, ANSWERED, answer_norm=0.5)), total / 4, reference.model)


def test_a_guide_masks_what_it_rates_as_high_as_the_positive(search):
    records, reference, total, masked = pairs(4, 2), Reference(search.model), 0, 0
    guide = SentenceTransformer(str(tiny.save_encoder(search.folder / "guide", seed=1)), device="cpu")
    for record in records:
        query, positive, *others = guide.encode(
            [record["query"], *record["pos"], *all_passages(records)], normalize_embeddings=True
        )
        kept = [
            t
            for t, v in zip(all_passages(records), others, strict=True)
            if t in record["pos"] or query @ v < query @ positive
        ]
        total -= reference.logprob(record["query"], record["pos"][0], kept)
        masked += 12 - len(kept)
    assert masked
    assert_same(step(*start(search, records, guide="guide")), total / 4, reference.model)


def test_gradient_caching_gives_the_gradient_of_the_plain_batch(search):
    plain = step(*start(search, ANSWERED, answer_norm=0.5))
    cached = step(*start(search, ANSWERED, answer_norm=0.5, gradient_cache=True, micro_rows=3))
    assert cached[0] == pytest.approx(plain[0], rel=1e-5)
    assert (cached[1] - plain[1]).norm() < 1e-3 * plain[1].norm()


def test_with_dropout_gradient_caching_equals_chunks_that_keep_their_graphs(search):
    search.model = tiny.save_encoder(search.folder / "dropping", hidden_dropout_prob=0.3)
    learner, batch = start(search, pairs(4, 2), gradient_cache=True, micro_rows=3)
    model = learner.module.eval()
    without_dropout = step(learner, batch)
    model.train()
    actual = step(learner, batch)
    assert actual[0] != pytest.approx(without_dropout[0], rel=1e-2)

    vectors = {}
    for number, indices in enumerate(model.split_micro_batches(batch["texts"], 3)):
        torch.manual_seed(derive_seed(derive_seed(0, 0, 0, 0), number))
        vectors |= zip(indices, model([batch["texts"][n] for n in indices]), strict=True)
    embeddings = torch.stack([vectors[n] for n in sorted(vectors)])
    losses = compute_losses(
        model.maybe_normalize(embeddings), embeddings.norm(dim=1), batch, learner._settings
    )
    assert_same(actual, losses["info_nce"], model)


def test_two_ranks_share_their_negatives_also_when_one_has_no_rows(search):
    start(search, [*ANSWERED, pairs(5, 2)[4]], gradient_cache=True, guide=search.model)
    arguments = [search.file, search.store, search.manifest()]
    torchrun(2, "tests.plugins.retrieval.ranks", *arguments, search.folder / "out")
    builder = make_builder(*arguments)
    for batch in builder.loader("train", 1):
        loss, expected = step(builder.learner, batch)
        for rank in range(2):
            actual = load_file(search.folder / f"out.{rank}")[str(batch["step"])]
            assert actual[0].item() == pytest.approx(loss, rel=1e-4)
            assert (actual[1:] - expected).norm() <= 1e-3 * expected.norm()


def test_a_mined_negative_without_a_score_does_not_end_distillation(search):
    learner, batch = start(search, SCORED, {"mine": {"ranks": [0, 12]}}, distill="kl_div")
    batch["teacher"][:, 1], batch["teacher"][:, 2] = 0, torch.nan
    assert 0 < accumulate_gradients(learner, batch, 0, Ranks())["kl_div"] < torch.inf
