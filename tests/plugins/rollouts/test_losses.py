"""Each loss and its gradient, against a plain loop over the tokens of unpacked samples."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from headrace.parallel.ranks import Ranks
from headrace.plugins.language import logprobs as language_logprobs
from headrace.plugins.language.rows import list_sequences
from headrace.plugins.rollouts.losses import LossInputs, estimate_kl
from headrace.plugins.rollouts.settings import PolicySettings
from headrace.training.optimizer import accumulate_gradients
from tests import tiny
from tests.plugins.retrieval.ranks import gradient
from tests.plugins.rollouts.data import quiz, rollout
from tests.support import chat
from tests.training.ranks import make_builder

OBJECTIVES = ["grpo", "gspo", "minirl", "cross_entropy"]
# (prompt, reply, advantage, step, how far each sampled logprob lies below the model's)
REPLIES = [
    ("a", "yes", 1.0, 9, [0.1, 0.5, -0.4, 1.2]),
    ("b", "no", -2.0, 7, [-0.1, -0.6, -2.5]),
    ("c", "ok", 0.5, 9, None),
    ("d", "hm", 1.5, 5, [0.4, 0.5, 0.6]),
]


@pytest.fixture
def job(fresh):
    fresh.kind = "rollouts"
    return fresh


def reply_logprobs(model, messages):
    """Return the ids and the logprobs of the last reply's tokens, through its stop token."""
    render = tiny.small_tokenizer().apply_chat_template
    start = len(render(messages[:-1], add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(render(messages)["input_ids"][:-1])
    return ids[start:], model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[
        start - 1 :, 0
    ]


def token_loss(objective, logp, ratio, advantage, age, mask):
    reach = mask and mask["cap"] * math.exp(-age * mask["decay"])
    if mask and ((advantage > 0 and ratio > 1 + 0.3 * reach) or (advantage < 0 and ratio < 1 - 0.2 * reach)):
        return 0 * logp
    if objective == "cross_entropy":
        return -logp
    if objective == "minirl":
        return -ratio.item() * advantage * logp
    return -min(ratio * advantage, ratio.clamp(0.8, 1.3) * advantage)


@pytest.mark.parametrize(
    ("objective", "reduction", "mask"),
    [
        *((name, reduction, None) for name in OBJECTIVES for reduction in ("token", "sequence")),
        *((name, "token", {"cap": 4, "decay": decay}) for name in OBJECTIVES[:3] for decay in (0, 0.7)),
    ],
)
def test_the_loss_and_gradient_are_the_references(job, monkeypatch, objective, reduction, mask):
    monkeypatch.setitem(language_logprobs.MAX_LOGITS_PER_CHUNK, "cpu", 700)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model)
    conversations, each, ratios = [[], []], [], []
    for number, (prompt, reply, advantage, step, offsets) in enumerate(REPLIES):
        messages = conversations[number // 3]
        messages += chat(prompt, reply)["messages"]
        ids, logps = reply_logprobs(model, messages)
        old = logps.detach() - torch.tensor(offsets or 0)
        messages[-1] |= {"advantage": advantage, "step": step}
        messages[-1] |= {"token_ids": ids.tolist(), "logprobs": old.tolist()} if offsets else {}
        own = (logps - old).mean().exp().expand(len(ids)) if objective == "gspo" else (logps - old).exp()
        each.append(
            [token_loss(objective, *pair, advantage, 9 - step, mask) for pair in zip(logps, own, strict=True)]
        )
        ratios += own.tolist()
    expected = (
        sum(map(sum, each)) / len(ratios) if reduction == "token" else sum(sum(r) / len(r) for r in each) / 4
    )
    expected.backward()

    train = {
        "objective": objective,
        "reduction": reduction,
        "device": "cpu",
        **({"ratio_mask": mask} if mask else {}),
    }
    job.job(
        [{"messages": m, "reward": r} for m, r in zip(conversations, (3, None), strict=True)],
        seq_len=128,
        train=train,
    )
    builder = make_builder(job.file, job.store, job.manifest())
    metrics = accumulate_gradients(builder.learner, next(iter(builder.loader("train", 1))), 0, Ranks())
    wanted = {"loss": expected.item(), "ratio": sum(ratios) / len(ratios), "age": 6 / 4, "reward": 3}
    if (objective, mask) == ("grpo", None):
        wanted["clipped"] = 7 / 13
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    found, expected = gradient(builder.learner.module), gradient(model)
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_positive_advantage_raises_its_replys_probability(job, objective):
    records = [rollout("q", "yes", 1), rollout("q", "no", 0)]
    keys = {
        "positive_only": objective == "cross_entropy",
        "train": {"objective": objective, "steps": 2, "lr": 1e-3},
    }
    models = job.model, job.job(records, seq_len=64, **keys).report("run")["model"]
    before, after = (
        reply_logprobs(transformers.AutoModelForCausalLM.from_pretrained(folder), records[0]["messages"])[
            1
        ].sum()
        for folder in models
    )
    assert after > before


def test_evaluation_is_the_cross_entropy_of_replies_with_a_positive_advantage(job):
    loss = job.job(quiz(3), sources=[{"path": "data.jsonl", "role": "eval"}]).report("evaluate")["metrics"][
        "loss"
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model)
    expected = torch.cat(
        [reply_logprobs(model, record["messages"])[1] for record in quiz(3) if record["reward"]]
    )
    assert loss == pytest.approx(-expected.mean().item(), rel=1e-2 if torch.cuda.is_available() else 1e-5)


SCORER = """
from headrace.plugin import Scorer
class Length(Scorer):
    def score(self, record, reply):
        return record["worth"] * len(reply)
"""


def test_a_scorer_rewards_the_greedy_reply_to_each_held_out_prompt(job):
    job.write("length.py", SCORER)
    records = [{"prompt": "A long question, please?", "worth": 1}, *(r | {"worth": 10} for r in quiz(1))]
    train = {"scorer": "length:Length", "max_new_tokens": 5, "device": "cpu"}
    metrics = job.job(records, sources=[{"path": "data.jsonl", "role": "eval"}], train=train).report(
        "evaluate"
    )["metrics"]

    model, tokenizer, replies = (
        transformers.AutoModelForCausalLM.from_pretrained(job.model),
        tiny.small_tokenizer(),
        {},
    )
    for prompt in ("A long question, please?", "0+0?"):
        inputs = tokenizer.apply_chat_template(
            chat(prompt)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        replies[prompt] = tokenizer.decode(
            model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        )
    lines = map(json.loads, (Path(metrics["files"]) / "replies.jsonl").read_text().splitlines())
    assert {line["messages"][0]["content"]: line["reply"] for line in lines} == replies
    long, short = map(len, replies.values())
    assert (metrics["prompts"], metrics["reward"]) == (2, (long + 10 * short) / 2)
    job.write("length.py", SCORER.replace("worth", "missing"))
    assert "length:Length failed" in job.refusal("evaluate")


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_kl_penalty_is_that_of_a_plain_loop(job, lora):
    other = tiny.save_model(job.folder / "other", tokenizer=tiny.small_tokenizer(), initializer_range=0.1)
    model, reference = map(transformers.AutoModelForCausalLM.from_pretrained, (job.model, other))
    records = [chat(prompt, reply, reward=n % 2, group=1) for n, (prompt, reply, *_) in enumerate(REPLIES)]
    logprobs, reference_logprobs = (
        torch.cat([reply_logprobs(each, record["messages"])[1] for record in records])
        for each in (model, reference)
    )
    difference = reference_logprobs.detach() - logprobs
    divergence = ((logprobs - logprobs.detach()).exp() * (difference.exp() - difference - 1)).mean()
    divergence.backward()

    def take_step(**train):
        builder = make_builder(job.job(records, train=train | {"lora": lora}).file, job.store, job.manifest())
        metrics = accumulate_gradients(builder.learner, next(iter(builder.loader("train"))), 0, Ranks())
        return metrics, gradient(builder.learner.module)

    plain, penalized = take_step(), take_step(kl=0.5, reference="other")
    assert penalized[0]["kl"] == pytest.approx(divergence.item(), rel=1e-4)
    assert penalized[0]["loss"] - plain[0]["loss"] == pytest.approx(0.5 * divergence.item(), rel=1e-4)
    assert lora or torch.allclose(penalized[1] - plain[1], 0.5 * gradient(model), atol=1e-5)
    assert take_step(kl=0.5)[0]["kl"] == pytest.approx(0, abs=1e-6)


def test_entropy_and_length_are_logged(job):
    records = [chat("a", reply, reward=n, group=1) for n, reply in enumerate(("yes", "no"))]
    builder = make_builder(job.job(records).file, job.store, job.manifest())
    batch = next(iter(builder.loader("train", 1)))
    metrics = accumulate_gradients(builder.learner, batch, 0, Ranks())
    model, entropies = transformers.AutoModelForCausalLM.from_pretrained(job.model), []
    for sequence in list_sequences(batch):
        logits = model(sequence.ids[None]).logits[0, :-1][sequence.is_target[1:]]
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
    assert (metrics["entropy"], metrics["length"]) == pytest.approx((sum(entropies) / 7, 3.5), rel=1e-5)


def test_a_stale_token_has_no_larger_share_of_the_kl_penalty_than_the_clip_allows():
    logprobs, ones = torch.tensor([-1.0, -1.0], requires_grad=True), torch.ones(2)
    inputs = LossInputs(logprobs, torch.tensor([-1.0, -13.0]), ones, ones, ones.long())
    estimate_kl(inputs, torch.tensor([-2.0, -2.0]), PolicySettings()).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([1, 1.3])
