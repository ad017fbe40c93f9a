"""The program that each rank runs for test_gradients.py."""

import json
import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from headrace.parallel.ranks import Ranks
from headrace.training.builder import RunBuilder
from headrace.training.optimizer import accumulate_gradients
from headrace.workspace import open_workspace
from tests.torchrun import end_rank


def make_builder(job, store, manifest):
    with open_workspace(job, store) as workspace:
        return RunBuilder(workspace, Path(manifest), workspace.base_model, workspace.job.training)


def known_losses(learner, rows, ranks):
    """Give the model a head under which token 1 always costs 4 and token 2 always costs 2."""
    logits = torch.full((learner.module.lm_head.out_features,), -1e9)
    logits[:3] = torch.tensor([math.log(1 - math.exp(-4) - math.exp(-2)), -4, -2])
    ids = torch.tensor([[*row, *[0] * (4 - len(row))] for row in rows])
    lengths = [[len(row)] if row else [] for row in rows]
    batch = {
        "input_ids": ids,
        "loss_weights": (ids > 0).float(),
        "lengths": lengths,
        "denominator": 4,
        "step": 0,
    }
    with learner.module.lm_head.register_forward_hook(lambda _, __, output: output * 0 + logits):
        return accumulate_gradients(learner, batch, 0, ranks)["loss"]


def main(job, store, manifest, out):
    dist.init_process_group("gloo")
    builder = make_builder(job, store, manifest)
    learner, ranks = builder.learner, builder.setup.ranks
    result = {"loss": accumulate_gradients(learner, next(iter(builder.loader("train"))), 0, ranks)["loss"]}
    result["norms"] = [float(p.grad.norm()) for p in learner.module.parameters()]
    rows = [[0, 1], [0, 2, 2, 2], []]
    result["known losses"] = known_losses(learner, [rows[ranks.rank]], ranks)
    result["known losses alone"] = known_losses(learner, rows, Ranks())
    Path(f"{out}.{ranks.rank}").write_text(json.dumps(result))
    end_rank()


if __name__ == "__main__":
    main(*sys.argv[1:])
