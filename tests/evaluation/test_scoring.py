import json
import math

import pytest
import torch
import transformers

from tests import tiny
from tests.support import sums
from tests.training.runs import job_for


def test_evaluation_is_the_mean_loss_of_each_source(fresh):
    fresh.write("b.jsonl", sums(30, 100))
    metrics = fresh.job(sums(30), sources=["data.jsonl", "b.jsonl"], holdout=0.3, seq_len=96).report(
        "evaluate"
    )["metrics"]
    model = transformers.AutoModelForCausalLM.from_pretrained(fresh.model)
    losses = {"data.jsonl": [], "b.jsonl": []}
    for sample in (each for each in fresh.inspect() if each["split"] == "held_out"):
        ids = torch.tensor(sample["input_ids"][:-1])  # without the newline after the stop token
        count = len(tiny.small_tokenizer()(sample["trained"][0])["input_ids"])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses[sample["source"]] += each[-count:].tolist()
    for name, values in losses.items():
        assert metrics["sources"][name]["loss"] == pytest.approx(
            sum(values) / len(values), rel=1e-2 if torch.cuda.is_available() else 1e-5
        )
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


def test_nothing_held_out_gives_a_warning_and_null_metrics(fresh):
    result = fresh.job(sums(9), train={"epochs": 2, "rows_per_step": 1}, seq_len=2048).cli("run", "--json")
    report = json.loads(result.out)
    assert "Nothing is held out" in result.err
    assert (report["steps"], report["metrics"]["after"]["loss"]) == (2, None)


def test_a_model_with_another_tokenizer_is_not_scored(fresh, smol):
    assert "another tokenizer" in job_for(fresh).refusal("evaluate", "--model", smol)
