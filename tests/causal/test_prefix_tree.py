"""Prefix trees give the loss and the gradient of their samples run one at a time."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.causal.micro_batch import MicroBatch
from headrace.causal.prefix_tree import PrefixTree, partition_into_trees
from headrace.causal.tree_attention import TreeAttention
from headrace.models.passes import Passes
from headrace.parallel.ranks import Ranks
from headrace.training.optimizer import accumulate_gradients
from tests.causal.test_gradients import check_against_reference, job_with
from tests.plugins.images.test_images import picture
from tests.plugins.retrieval.ranks import gradient
from tests.plugins.rollouts.data import quiz
from tests.support import Project, chat, sums
from tests.training.ranks import make_builder

SEQUENCES = st.lists(st.lists(st.integers(1, 3), min_size=2, max_size=9), min_size=1, max_size=8)


def learner_of(job):
    builder = make_builder(job.file, job.store, job.manifest())
    builder.learner.module.train()
    return builder.learner, next(iter(builder.loader("train")))


def both_ways(learner, batch):
    """The metrics with sharing, once they and the gradient have been compared with those without."""
    results = []
    for min_saved_fraction in (0, 2):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "headrace.plugins.language.cutting._MIN_SAVED_FRACTION", {"cpu": min_saved_fraction}
            )
            learner.module.zero_grad()
            results.append((accumulate_gradients(learner, batch, 0, Ranks()), gradient(learner.module)))
    (shared, found), (apart, expected) = results
    assert apart["computed_tokens"] == apart["tokens"]
    assert shared["loss"] == pytest.approx(apart["loss"], rel=1e-4, abs=1e-6)
    assert (found - expected).norm() <= 1e-4 * expected.norm() + 1e-6
    return shared


@given(SEQUENCES, st.integers(1, 40))
def test_trees_hold_each_sample_once_and_each_prefix_once_within_the_budget(sequences, budget):
    keys = [np.array(each) for each in sequences]
    groups = list(partition_into_trees(keys, [1] * len(keys), budget))
    assert sorted(n for group in groups for n in group) == list(range(len(keys)))
    for group in groups:
        tree = PrefixTree.build([keys[n] for n in group])
        prefixes = [tuple(sequences[n][: k + 1]) for n in group for k in range(len(sequences[n]))]
        distinct = [prefixes[index] for index in tree.first_indices]
        assert sorted(distinct) == sorted(set(prefixes))
        assert [distinct[index] for index in tree.inverse_indices] == prefixes
        assert len(distinct) <= budget or len(group) == 1
        for key, prefix in enumerate(distinct):
            seeing = [query for query, each in enumerate(distinct) if each[: len(prefix)] == prefix]
            assert seeing == list(range(key, tree.subtree_ends[key]))


@pytest.fixture(scope="module", params=["next_token", "grpo", "gspo"])
def learner(request, tmp_path_factory, small):
    folder, policy = tmp_path_factory.mktemp("sharing"), request.param != "next_token"
    job = Project(folder, folder / "store", small, "rollouts" if policy else "chat")
    train = {"objective": request.param, "device": "cpu", "micro_rows": 1}
    return learner_of(job.job(quiz(2) if policy else sums(3), seq_len=48, train=train))[0]


@settings(max_examples=25)
@given(SEQUENCES, st.integers(0, 2**31), st.integers(1, 2))
def test_loss_and_gradient_with_sharing_equal_those_without(learner, sequences, seed, stretch):
    """Each sample has its own weights, advantages and logprobs, also on the tokens that it shares."""
    torch.manual_seed(seed)
    rows = [torch.tensor(each).repeat_interleave(stretch) for each in sequences]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    weights = torch.randint(3, ids.shape) * (ids > 0) * 0.7
    weights[:, :2] = torch.tensor([0, 1.0])
    batch = {
        "input_ids": ids,
        "loss_weights": weights,
        "lengths": [[len(row)] for row in rows],
        "denominator": int(weights.count_nonzero()),
        "step": 0,
        "advantages": torch.randn(len(ids), 1).expand(ids.shape),
        "logprobs": -5 - torch.rand(ids.shape) * 2,
        "reply_ids": torch.arange(1, len(ids) + 1)[:, None].expand(ids.shape),
        **dict.fromkeys(("policy_steps", "rewards"), torch.zeros(ids.shape)),
        "replies": len(ids),
        "replies_with": {"rewards": 0, "policy_steps": 0},
    }
    distinct = len({tuple(row[: n + 1].tolist()) for row in rows for n in range(len(row))})
    computed = both_ways(learner, batch)["computed_tokens"]
    assert computed == distinct if max(distinct, batch["denominator"]) <= 48 else computed >= distinct


@pytest.mark.parametrize(
    ("shared", "is_shrunk", "sizes"), [(36, False, [46]), (36, True, [38] * 5), (1, False, [9, 17, 17])]
)
def test_small_passes_grow_only_where_they_would_repeat_a_long_prefix(learner, shared, is_shrunk, sizes):
    own = 2 if shared > 1 else 8
    ids = torch.tensor([[1] * shared + [2 + n] * own for n in range(5)])
    batch = {"input_ids": ids, "loss_weights": (ids > 1) * 1.0, "lengths": [[shared + own]] * 5}
    cutter = learner._runner.cutter
    passes = cutter.cut_step(batch, Passes(20, planned_tree_tokens=48, is_shrunk=is_shrunk))
    assert sorted(len(each.computed_ids) for each in passes) == sizes


@settings(max_examples=10)
@given(SEQUENCES)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_mask_for_cuda_gives_what_the_calls_by_node_give(sequences):
    ids = torch.tensor([token for each in sequences for token in each]).repeat_interleave(23)
    (merged,) = MicroBatch(ids, ids * 0, [23 * len(each) for each in sequences]).to_prefix_trees(len(ids))
    q, k, v = (torch.randn(1, heads, len(merged.tree.first_indices), 8) for heads in (4, 2, 2))
    attention = TreeAttention(merged.tree, q.device)
    expected = attention(q, k, v, scale=0.3)
    assert torch.allclose(attention.flex(q, k, v, 0.3), expected, atol=1e-5)
    assert torch.allclose(attention.by_node(q, k, v, 0.3), expected, atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_flex_attention_gives_the_gradient_to_within_bf16(fresh, monkeypatch):
    monkeypatch.setattr("headrace.plugins.language.cutting._MIN_SAVED_FRACTION", {"cuda": 0})
    job = job_with(fresh, "llama", {"head_dim": 64}, device="cuda")
    metrics = check_against_reference(job, tolerance=0.08)
    assert metrics["computed_tokens"] < metrics["tokens"]


@pytest.mark.parametrize(
    ("architecture", "model", "train", "shares"),
    [
        ("llama", {}, {"activation_checkpointing": True}, True),
        ("llama", {}, {"lora": {}}, True),
        ("mistral", {"sliding_window": 100}, {}, True),
        ("mistral", {"sliding_window": 9}, {}, False),
        ("llama", {"attention_dropout": 0.1}, {}, False),
        ("llama", {}, {"lora": {"dropout": 0.1}}, False),
        ("gemma2", {"attn_logit_softcapping": 1.0}, {}, False),
    ],
)
def test_sharing_turns_itself_on_only_where_it_changes_nothing(fresh, architecture, model, train, shares):
    metrics = accumulate_gradients(
        *learner_of(job_with(fresh, architecture, model, device="cpu", **train)), 0, Ranks()
    )
    assert (metrics["computed_tokens"] < metrics["tokens"]) == shares


def test_equal_ids_are_shared_only_where_the_images_are_equal_too(fresh, shared_store, vision):
    fresh.model, fresh.store = vision, shared_store
    fresh.write("red.png", picture("red"))
    fresh.write("blue.png", picture("blue"))

    def computed(*images):
        records = [chat("<image>What?", f"{n} flags.", images=[name]) for n, name in enumerate(images)]
        job = fresh.job([*records, chat("What?", "Nothing.")], seq_len=512, train={"device": "cpu"})
        return both_ways(*learner_of(job))["computed_tokens"]

    assert computed("red.png", "red.png", "blue.png") > computed("red.png", "red.png", "red.png") + 10


def test_the_summary_reports_the_saving_and_the_wait_for_data(fresh):
    job = fresh.job([each | {"system": "Be brief. " * 9} for each in sums(8)], train={"device": "cpu"})
    report = job.report("run")
    (step,) = map(json.loads, Path(report["model"]).with_name("metrics.jsonl").read_text().splitlines())
    samples = job.ids()
    distinct = len({tuple(ids[: n + 1]) for ids in samples for n in range(len(ids))})
    assert (report["training"]["tokens"], report["training"]["computed_tokens"]) == (
        report["tokens"],
        distinct,
    )
    assert 0 < step["data_wait"] == report["training"]["data_wait"] < 1
    assert f"Shared prefixes saved {1 - distinct / report['tokens']:.0%}" in job.cli("run").out


def test_long_nodes_give_the_gradient_of_dense_attention():
    tree = PrefixTree.build([np.array([0] * 300 + [branch] * (100 * branch)) for branch in (1, 2)])
    inputs = [torch.randn(1, heads, 600, 8, requires_grad=True) for heads in (4, 2, 2)]
    places = torch.arange(600)
    mask = (places <= places[:, None]) & (places[:, None] < torch.from_numpy(tree.subtree_ends))
    dense = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    outputs = TreeAttention(tree, dense.device)(*inputs), dense
    found, expected = ([each, *torch.autograd.grad(each.square().sum(), inputs)] for each in outputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
