"""The cheaper dropout for the CPU has the distribution of torch's."""

import pytest
import torch
import transformers
from torch.nn import functional

from headrace.models.dropout import fast_dropout


@pytest.fixture
def model(bert):
    return transformers.AutoModel.from_pretrained(bert).train()


def test_dropout_keeps_the_mean_and_follows_the_seed(model):
    def draw(seed):
        torch.manual_seed(seed)
        with fast_dropout(model):
            return functional.dropout(torch.ones(999, 101), 0.1), functional.dropout(
                torch.ones(999, 101), 0.1
            )

    first, second = draw(0)
    assert float((first == 0).float().mean()) == pytest.approx(0.1, abs=0.005)
    assert float(first.mean()) == pytest.approx(1, abs=0.005)
    assert (torch.equal(first, draw(0)[0]), torch.equal(first, second)) == (True, False)
    torch.manual_seed(0)
    assert not torch.equal(first, functional.dropout(torch.ones(999, 101), 0.1))


@pytest.mark.parametrize("is_boolean", [True, False])
def test_attention_is_torchs_on_average(model, is_boolean):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 6, 4).expand(3, 4000, 2, 6, 4)
    mask = torch.arange(6).expand(1, 1, 6, 6) < 4 if is_boolean else torch.randn(1, 2, 6, 6)
    expected = functional.scaled_dot_product_attention(query, key, value, mask, scale=0.7)
    with fast_dropout(model):
        drawn = functional.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.2, scale=0.7)
    torch.testing.assert_close(drawn.mean(0), expected[0], atol=0.05, rtol=0)
    assert drawn.std(0).min() > 0
