"""The preference losses and their gradients, against TRL's trainers on the same batch."""

import datasets
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

from headrace.parallel.ranks import Ranks
from headrace.plugins.language import logprobs
from headrace.plugins.language.rows import list_sequences
from headrace.training.optimizer import accumulate_gradients
from tests import tiny
from tests.plugins.preference.data import pair, pairs, thumbs
from tests.plugins.retrieval.ranks import gradient
from tests.torchrun import torchrun
from tests.training.ranks import make_builder


@pytest.fixture
def job(fresh):
    """The reference is near the model, so that no sigmoid is flat and KTO's baseline is above 0."""
    fresh.kind = "preference"
    model = transformers.AutoModelForCausalLM.from_pretrained(fresh.model)
    with torch.no_grad():
        model.model.norm.weight *= 1.2
    model.save_pretrained(fresh.folder / "reference")
    tiny.small_tokenizer().save_pretrained(fresh.folder / "reference")
    return fresh


def take_step(job, records, passes=None, keys=None, **train):
    """Return the first step's metrics and gradient, and its batch."""
    train |= {} if train.get("objective") == "orpo" else {"reference": "reference"}
    job.job(records, **{"seq_len": 128, "shuffle": False, "train": train} | (keys or {}))
    builder = make_builder(job.file, job.store, job.manifest())
    if passes:
        builder.setup.passes.tokens, builder.setup.passes.is_shrunk = passes, True
    (batch,) = builder.loader("train", 1)
    builder.learner.module.train()
    return accumulate_gradients(builder.learner, batch, 0, Ranks()), gradient(builder.learner.module), batch


def split_ids(batch):
    return [
        (each.ids[~each.is_target].tolist(), each.ids[each.is_target].tolist())
        for each in list_sequences(batch)
    ]


def run_trl(job, trainer_class, config_class, dataset, **options):
    """Return TRL's loss and gradient on the whole dataset as one batch."""
    model, reference = map(
        transformers.AutoModelForCausalLM.from_pretrained, (job.model, job.folder / "reference")
    )
    config = config_class(
        str(job.folder / "trl"),
        per_device_train_batch_size=len(dataset),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        **options,
    )
    arguments = {} if "ORPO" in config_class.__name__ else {"ref_model": reference}
    tokenizer = tiny.small_tokenizer()
    tokenizer.pad_token = "<bos>"
    trainer = trainer_class(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(dataset),
        processing_class=tokenizer,
        **arguments,
    )
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), gradient(model)


def as_texts(batch):
    """Return each sequence's prompt and reply as texts, from which TRL gets the same ids."""
    decode = tiny.small_tokenizer().decode
    return [(decode(prompt), decode(reply[:-1])) for prompt, reply in split_ids(batch)]


def as_pairs(batch):
    texts = as_texts(batch)
    return [pair(*chosen, rejected[1]) for chosen, rejected in zip(texts[::2], texts[1::2], strict=True)]


def assert_equal(ours, theirs):
    assert ours[0]["loss"] == pytest.approx(theirs[0], rel=1e-5, abs=1e-5)
    assert theirs[1].abs().max() > 1e-3
    assert (ours[1] - theirs[1]).abs().max() < min(1e-4, 1e-4 * theirs[1].abs().max())


@pytest.mark.parametrize(
    ("count", "ours", "theirs"),
    [
        (5, {"beta": 0.2}, {"beta": 0.2}),
        (5, {"loss": "ipo"}, {"loss_type": ["ipo"]}),
        (5, {"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        # TRL's `sigmoid` takes no smoothing. On one pair, its `aot` is the same loss with it.
        (1, {"label_smoothing": 0.2}, {"loss_type": ["aot"], "label_smoothing": 0.2}),
    ],
)
def test_dpo_is_trls(job, count, ours, theirs):
    step = take_step(job, pairs(count), **ours)
    assert_equal(step, run_trl(job, trl.DPOTrainer, trl.DPOConfig, as_pairs(step[2]), **theirs))


def test_kto_is_trls(job, monkeypatch):
    # Both take a reply's neighbour for the baseline, but TRL shuffles first.
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, seed: self)
    weights = {"desirable_weight": 1.5, "undesirable_weight": 0.7}
    step = take_step(job, thumbs(6), objective="kto", **weights)
    labelled = zip(as_texts(step[2]), step[2]["is_chosen"], strict=True)
    dataset = [{"prompt": prompt, "completion": reply, "label": label} for (prompt, reply), label in labelled]
    assert step[0]["kl"] > 0.1
    assert_equal(step, run_trl(job, trl.KTOTrainer, trl.KTOConfig, dataset, **weights))


@pytest.mark.filterwarnings("ignore")
def test_orpo_is_trls(job):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    class Trainer(ORPOTrainer):
        def tokenize_row(self, feature, model=None):
            """Keep the ids as they are. TRL would put a BOS before a prompt that the template gives none."""
            row = {}
            for side in ("chosen", "rejected"):
                prompt, reply = feature[f"{side}_parts"]
                ids = prompt + reply
                row |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids)}
                row[f"{side}_labels"] = [-100] * len(prompt) + reply
            return row

    step = take_step(job, pairs(5), objective="orpo", beta=0.3)
    ids = split_ids(step[2])
    parts = zip(as_pairs(step[2]), ids[::2], ids[1::2], strict=True)
    dataset = [
        texts | {"chosen_parts": chosen, "rejected_parts": rejected} for texts, chosen, rejected in parts
    ]
    assert_equal(step, run_trl(job, Trainer, ORPOConfig, dataset, beta=0.3, remove_unused_columns=False))


SHARED = [*pairs(7), pair("0+0?", "Please: 0", "No."), pair("0+0?", "Yes.", "No.")]


@pytest.mark.parametrize("objective", ["dpo", "kto", "orpo"])
def test_packing_and_passes_change_the_gradient_only_by_rounding(job, monkeypatch, objective):
    metrics, expected, _ = take_step(job, SHARED, objective=objective)
    monkeypatch.setitem(logprobs.MAX_LOGITS_PER_CHUNK, "cpu", 1500)
    for passes, keys in (
        (1, {}),
        (60, {"shuffle": True}),
        (None, {"seq_len": 64, "shuffle": True, "seed": 1}),
    ):
        other, found, _ = take_step(job, SHARED, passes, keys, objective=objective, rows_per_step=9)
        assert (found - expected).abs().max() < 1e-5 * expected.abs().max()
        for name in ("loss", "margin", "preference_accuracy", "tokens"):
            assert other[name] == pytest.approx(metrics[name], abs=1e-5)


def test_a_prompt_and_a_reply_that_recur_in_a_step_are_computed_once(job):
    metrics, _, batch = take_step(job, SHARED)
    sequences = [each.ids.tolist() for each in list_sequences(batch)]
    assert metrics["computed_tokens"] == len(
        {tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))}
    )
    assert metrics["tokens"] == sum(map(len, sequences))


def test_ranks_change_the_gradient_only_by_rounding(job):
    """KTO has the most to share: its baseline is that of the whole step. One of the ranks has no sample."""
    metrics, expected, _ = take_step(job, SHARED[:4], keys={"seq_len": 96}, objective="kto", rows_per_step=3)
    torchrun(3, "tests.plugins.retrieval.ranks", job.file, job.store, job.manifest(), job.folder / "out")
    for rank in range(3):
        found = load_file(job.folder / f"out.{rank}")["0"]
        assert found[0] == pytest.approx(metrics["loss"], abs=1e-5)
        assert (found[1:] - expected).abs().max() < 1e-5 * expected.abs().max()
