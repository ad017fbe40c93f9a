"""The program that each rank runs for test_losses.py."""

import sys

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from headrace.training.optimizer import accumulate_gradients
from tests.torchrun import end_rank
from tests.training.ranks import make_builder


def gradient(module):
    flat = torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])
    module.zero_grad()
    return flat


if __name__ == "__main__":
    dist.init_process_group("gloo")
    builder = make_builder(*sys.argv[1:4])
    result = {}
    for batch in builder.loader("train", 1):
        loss = accumulate_gradients(builder.learner, batch, 0, builder.setup.ranks)["loss"]
        result[str(batch["step"])] = torch.cat([torch.tensor([loss]), gradient(builder.learner.module)])
    save_file(result, f"{sys.argv[4]}.{dist.get_rank()}")
    end_rank()
