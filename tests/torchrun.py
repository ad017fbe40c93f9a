"""Starts a test's program on several ranks, and ends each of them."""

import os
import subprocess
import sys

from tests.support import ROOT


def torchrun(ranks, module, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    program = [f"--nproc-per-node={ranks}", "-m", module, *arguments]
    subprocess.run([*launcher, *program], check=True, cwd=ROOT)


def end_rank():
    """Skips Python's shutdown, in which gloo may abort. See docs/how-to/use-your-own-trainer.md."""
    sys.stdout.flush()
    os._exit(0)
