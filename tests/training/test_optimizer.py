import pytest

from headrace.settings.job import Training
from headrace.training.optimizer import compute_lr


def test_the_rate_warms_up_and_then_decays():
    rates = [compute_lr(Training(lr=1, warmup=0.2, decay="linear"), step, 10) for step in range(10)]
    assert rates == pytest.approx([0.5, 1, 1, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8])
    assert compute_lr(Training(lr=1, warmup=0), 5, 10) == pytest.approx(0.5)
