"""The cheaper operations for training an encoder on the CPU compute what torch's do."""

import pytest
import torch
import transformers
from torch.nn import functional

from headrace.models.cpu_training import fast_training


@pytest.fixture
def model(bert):
    return transformers.AutoModel.from_pretrained(bert).train()


def test_dropout_keeps_the_mean_and_follows_the_seed(model):
    def draw(seed):
        torch.manual_seed(seed)
        with fast_training(model):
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
    with fast_training(model):
        drawn = functional.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.2, scale=0.7)
    torch.testing.assert_close(drawn.mean(0), expected[0], atol=0.05, rtol=0)
    assert drawn.std(0).min() > 0


def test_an_embedding_table_gets_the_same_dense_gradient(model):
    ids, table = torch.tensor([[5, 7, 5, 0]]), model.embeddings.word_embeddings.weight
    for _ in range(2):
        model(ids).pooler_output.sum().backward()
    expected, table.grad = table.grad, None
    with fast_training(model):
        (model(ids).pooler_output + model(ids).pooler_output).sum().backward()
    torch.testing.assert_close(table.grad, expected)
