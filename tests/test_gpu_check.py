"""`make gpu-check`, rehearsed on the CPU. It also covers bf16 and fp16 in every kind of learner."""

import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_check import paths, runs, speed
from benchmarks.gpu_check.__main__ import attempt
from tests.support import ROOT

SLOW = ("A run under DDP",)


@pytest.mark.parametrize("part", [paths, runs, speed], ids=lambda part: part.__name__)
def test_every_check_passes_on_the_cpu(part, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(speed, "measure_rate", lambda *_: 1e12)
    checks = [(name, check) for name, check in part.checks(tmp_path, "cpu") if name not in SLOW]
    assert [name for name, check in checks if not attempt(name, check)] == [], capsys.readouterr().out
    assert capsys.readouterr().out.count("not run") == (part is runs)


def test_a_wrong_gradient_fails_its_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "headrace.causal.attention._is_faster_in_fp32",
        lambda query: query.itemsize == 2 and query.data.mul_(2) is not None,
    )
    assert not attempt("bf16", dict(paths.checks(tmp_path, "cpu"))["Packed rows in bf16"])
    assert "gradient off by" in capsys.readouterr().out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.timeout(600)
def test_every_check_passes_on_a_gpu():
    assert subprocess.run([sys.executable, "-m", "benchmarks.gpu_check"], cwd=ROOT).returncode == 0
